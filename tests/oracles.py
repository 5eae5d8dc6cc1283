"""The papers' equations in PyTorch, a sentence at a time, in float64 and with no padding."""

import torch


def _cell(kind, weights, x, state):
    """PyTorch's own cell, run with the given weights."""
    cell = (torch.nn.LSTMCell if kind == "lstm" else torch.nn.GRUCell)(len(x), len(state[0]))
    named = {
        "weight_ih": weights["input_kernel"].T,
        "weight_hh": weights["state_kernel"].T,
        "bias_ih": weights["bias"],
        "bias_hh": torch.zeros_like(weights["bias"]),
    }
    if kind == "lstm":
        return torch.func.functional_call(cell, named, (x, tuple(state)))
    return (torch.func.functional_call(cell, named, (x, state[0])),)


def _output(p, x):
    return p.get("output_kernel", p["embedding"]) @ x + p["output_bias"]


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
        logits.append(_output(p, x))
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
        logits.append(_output(p, d))
    return torch.stack(logits), attention


def _norm(p, x):
    return torch.nn.functional.layer_norm(x, x.shape[-1:], p["scale"], p["bias"], eps=1e-6)


def _feed_forward(p, x):
    return x + torch.relu(_norm(p["norm"], x) @ p["up"]["kernel"]) @ p["down"]["kernel"]


def _lstm(weights, inputs, state):
    return torch.stack([(state := _cell("lstm", weights, x, state))[0] for x in inputs])


def _memory(config, p, example):
    items = []
    if config.objects:
        items += [*example["objects"][: example["object_count"]] @ p["project_objects"]["kernel"]]
    if config.image:
        items.append(example["image"] @ p["project_image"]["kernel"])
    items = [_norm(p["features_norm"], _feed_forward(p["refine"], item)) for item in items]
    if config.words:
        x = p["embedding"][example["source"][example["source"] > 0]] * config.hidden**0.5
        zeros = (torch.zeros(config.hidden // 2, dtype=x.dtype),) * 2
        for layer in (p[f"encoder_{depth}"] for depth in range(config.layers)):
            y = _norm(layer["norm"], x)
            both = _lstm(layer["left"], y, zeros), _lstm(layer["right"], y.flip(0), zeros).flip(0)
            x = x + torch.cat(both, dim=1) @ layer["out"]["kernel"]
        items += [*_norm(p["words_norm"], x)]
    return items


def translator(config, p, example):
    items, weights = _memory(config, p, example), []
    summary = sum(items) / len(items) if items else torch.zeros(config.hidden).double()
    x = p["embedding"][example["tokens"]] + p["languages"][example["language"]]
    x = x * config.hidden**0.5
    for depth in range(config.layers):
        own, attention = p[f"recurrence_{depth}"], p[f"attention_{depth}"]
        c = summary @ own["first"]["kernel"]
        x = x + _lstm(own["lstm"], _norm(own["norm"], x), (c.tanh(), c)) @ own["out"]["kernel"]
        if items:
            module = torch.nn.MultiheadAttention(config.hidden, config.heads, bias=False)
            named = {
                "in_proj_weight": torch.cat(
                    [attention[name]["kernel"].T for name in ("query", "key", "value")]
                ),
                "out_proj.weight": attention["out"]["kernel"].T,
            }
            read = (_norm(attention["norm"], x), torch.stack(items), torch.stack(items))
            change, weights = torch.func.functional_call(module, named, read)
            x = x + change
    hidden = _norm(p["output_norm"], _feed_forward(p["finish"], x))
    return torch.stack([_output(p, row) for row in hidden]), list(weights)


def run(config, params, batch, smoothing=0.0):
    """Each row's logits and attention, and the weighted loss."""
    rows, loss = [], 0
    for row in range(len(batch["tokens"])):
        example = {name: torch.tensor(x[row]) for name, x in batch.items()}
        example = {k: x.double() if x.is_floating_point() else x.long() for k, x in example.items()}
        rows.append(globals()[config.config_class.kind](config, params, example))
        losses = torch.nn.functional.cross_entropy(
            rows[-1][0], example["targets"], reduction="none", label_smoothing=smoothing
        )
        loss = loss + losses @ example["weights"]
    return rows, loss
