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


def _features(config, p, example):
    items = []
    if config.objects:
        items += [*example["objects"][: example["object_count"]] @ p["project_objects"]["kernel"]]
    if config.image:
        items.append(example["image"] @ p["project_image"]["kernel"])
    return [_norm(p["features_norm"], _feed_forward(p["refine"], item)) for item in items]


def _memory(config, p, example):
    items = _features(config, p, example)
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


def _torch_layer(kind, config, attentions, feed_forward, *arguments, **options):
    """PyTorch's own Transformer layer, run with the given weights and with zero biases."""
    layer = kind(
        config.hidden,
        config.heads,
        config.feed_forward or 2 * config.hidden,
        dropout=0,
        layer_norm_eps=1e-6,
        norm_first=True,
    )
    named = {name: torch.zeros_like(x).double() for name, x in layer.named_parameters()}
    for name, own in attentions.items():
        kernels = [own[part]["kernel"].T for part in ("query", "key", "value")]
        named[f"{name}.in_proj_weight"] = torch.cat(kernels)
        named[f"{name}.out_proj.weight"] = own["out"]["kernel"].T
    named["linear1.weight"] = feed_forward["up"]["kernel"].T
    named["linear2.weight"] = feed_forward["down"]["kernel"].T
    for number, block in enumerate([*attentions.values(), feed_forward], 1):
        named[f"norm{number}.weight"] = block["norm"]["scale"]
        named[f"norm{number}.bias"] = block["norm"]["bias"]
    return torch.func.functional_call(layer, named, arguments, options)


def _with_positions(x):
    steps, hidden = x.shape
    angles = torch.arange(steps)[:, None] / 10000 ** (2 * torch.arange(hidden // 2) / hidden)
    return x * hidden**0.5 + torch.cat([angles.sin(), angles.cos()], dim=1)


def transformer(config, p, example):
    items = _features(config, p, example)
    if config.words:
        x = _with_positions(p["embedding"][example["source"][example["source"] > 0]])
        for depth in range(config.layers):
            blocks = (
                {"self_attn": p[f"encoder_attention_{depth}"]},
                p[f"encoder_feed_forward_{depth}"],
            )
            x = _torch_layer(torch.nn.TransformerEncoderLayer, config, *blocks, x)
        items += [*_norm(p["words_norm"], x)]
    x = _with_positions(p["embedding"][example["tokens"]] + p["languages"][example["language"]])
    later = torch.ones(len(x), len(x), dtype=bool).triu(1)
    for depth in range(config.layers):
        own, cross = p[f"decoder_attention_{depth}"], p[f"attention_{depth}"]
        blocks = {"self_attn": own, "multihead_attn": cross}, p[f"decoder_feed_forward_{depth}"]
        kind = torch.nn.TransformerDecoderLayer
        x = _torch_layer(kind, config, *blocks, x, torch.stack(items), tgt_mask=later)
    return torch.stack([_output(p, row) for row in _norm(p["output_norm"], x)]), None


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
