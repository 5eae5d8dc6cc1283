"""The papers' equations in PyTorch, a sentence at a time, in float64 and with no padding."""

import torch


def _cell(kind, weights, x, state):
    """PyTorch's own cell, run with the given weights."""
    cell = (torch.nn.LSTMCell if kind == "lstm" else torch.nn.GRUCell)(len(x), len(x))
    named = {
        "weight_ih": weights["input_kernel"].T,
        "weight_hh": weights["state_kernel"].T,
        "bias_ih": weights["bias"],
        "bias_hh": torch.zeros_like(weights["bias"]),
    }
    if kind == "lstm":
        return torch.func.functional_call(cell, named, (x, tuple(state)))
    return (torch.func.functional_call(cell, named, (x, state[0])),)


def elliott(config, p, example):
    states, logits = list(p["initial_state"]), []
    for t, token in enumerate(example["tokens"]):
        x = p["embedding"][token]
        if config.image == "every" or (config.image == "first" and t == 0):
            x = x + example["image"] @ p["project_image"]["kernel"]
        if "project_source_vector" in p and t == 0:
            x = x + example["source_vector"] @ p["project_source_vector"]["kernel"]
        for depth in range(config.layers):
            states[depth] = _cell(config.cell, p[f"layers_{depth}"], x, states[depth])
            x = states[depth][0]
        logits.append(p["output_kernel"] @ x + p["output_bias"])
    return torch.stack(logits), None


def mat(config, p, example):
    objects = example["objects"][: example["object_count"]] if config.objects else []
    items = [item @ p["project_item"]["kernel"] for item in objects]
    items.append(example["image"] @ p.get("project_image", p["project_item"])["kernel"])
    state, encoded = (torch.zeros_like(items[0]),) * 2, []
    for item in items:
        state = _cell("lstm", p["decoder" if config.shared_lstm else "encoder"], item, state)
        encoded.append(state[0])
    logits, attention = [], []
    for token in example["tokens"]:
        state = _cell("lstm", p["decoder"], p["embedding"][token], state)
        d = state[0]
        if config.attention:
            u = [
                p["score"][:, 0] @ torch.tanh(h @ p["key"]["kernel"] + d @ p["query"]["kernel"])
                for h in encoded
            ]
            attention.append(a := torch.softmax(torch.stack(u), 0))
            d = torch.cat([d, a @ torch.stack(encoded)]) @ p["combine"]["kernel"]
        logits.append(p["output_kernel"] @ d + p["output_bias"])
    return torch.stack(logits), attention


def run(config, params, batch):
    """Each row's logits and attention, and the weighted loss."""
    rows, loss = [], 0
    for row in range(len(batch["tokens"])):
        example = {name: torch.tensor(x[row]) for name, x in batch.items()}
        example = {k: x.double() if x.is_floating_point() else x.long() for k, x in example.items()}
        rows.append({"elliott": elliott, "mat": mat}[config.kind](config, params, example))
        losses = torch.nn.functional.cross_entropy(
            rows[-1][0], example["targets"], reduction="none"
        )
        loss = loss + losses @ example["weights"]
    return rows, loss
