"""The model in plain loops, from the tensors of a checkpoint. It shares no arithmetic with the package."""

import math

import torch

from minigpt.checkpoint.weights import named_weights


def turn(vector, position, base):
    half, turned = len(vector) // 2, vector.clone()
    for i in range(half):
        angle = position * base ** (-i / half)
        turned[i] = vector[i] * math.cos(angle) - vector[i + half] * math.sin(angle)
        turned[i + half] = vector[i] * math.sin(angle) + vector[i + half] * math.cos(angle)
    return turned


def plain_forward(model, ids):
    config, weights = model.config, {name.removeprefix("model."): w for name, w in named_weights(model).items()}

    def project(name, x):
        return weights[f"{name}.weight"] @ x + weights.get(f"{name}.bias", 0)

    def norm(name, x, kind=config.norm, eps=config.norm_eps):
        if f"{name}.weight" not in weights:
            return x
        x = x - x.mean() if kind == "layernorm" else x
        return x / math.sqrt((x * x).mean() + eps) * weights[f"{name}.weight"] + weights.get(f"{name}.bias", 0)

    def heads(at, x, owner, owners_x, position):
        """One token's (query, key, value) for each query head."""
        if config.q_latent_dim:
            queries = project(f"{at}.q_b_proj", norm(f"{at}.q_a_layernorm", project(f"{at}.q_a_proj", x), eps=1e-6))
        else:
            queries = project(f"{at}.q_proj", x)
        if config.attention == "mla":
            latent, shared = project(f"{owner}.kv_a_proj_with_mqa", owners_x).tensor_split([config.kv_latent_dim])
            both = project(f"{at}.kv_b_proj", norm(f"{owner}.kv_a_layernorm", latent, "rmsnorm", 1e-6))
            keys, values = both.view(config.n_heads, -1).tensor_split([config.key_dim], dim=1)
        else:
            keys, values = (
                project(f"{owner}.{name}", owners_x).view(config.n_kv_heads, -1) for name in ("k_proj", "v_proj")
            )
            shared = project(f"{owner}.k_rope_proj", owners_x) if config.position == "decoupled" else None
        for head, query in enumerate(queries.view(config.n_heads, -1)):
            group = head // (config.n_heads // len(keys))
            key = keys[group]
            if config.position == "rope":
                query, key = turn(query, position, config.rope_base), turn(key, position, config.rope_base)
            elif config.position == "decoupled":
                query = torch.cat([query[: len(key)], turn(query[len(key) :], position, config.rope_base)])
                key = torch.cat([key, turn(shared, position, config.rope_base)])
            yield query, key, values[group]

    def mlp(at, x):
        up = project(f"{at}.up_proj", x)
        if config.activation == "swiglu":
            gate = project(f"{at}.gate_proj", x)
            return project(f"{at}.down_proj", gate / (1 + torch.exp(-gate)) * up)
        return project(f"{at}.down_proj", up * (1 + torch.erf(up / math.sqrt(2))) / 2)

    def experts(at, x):
        if not config.n_experts:
            return mlp(at, x)
        scores = project(f"{at}.gate", x).exp().tolist()
        chosen = sorted(range(config.n_experts), key=lambda number: -scores[number])[: config.experts_per_token]
        total = sum(scores[number] for number in chosen) if len(chosen) > 1 else sum(scores)
        return sum(scores[number] / total * mlp(f"{at}.experts.{number}", x) for number in chosen)

    def deltanet(at, xs):
        H, G, D, Dv = config.n_heads, config.n_kv_heads, config.head_dim, config.value_dim
        projected = [project(f"{at}.in_proj_qkv", x) for x in xs]
        taps, states = weights[f"{at}.conv_weight"][:, 0], torch.zeros(H, D, Dv, dtype=torch.float64)
        for t, x in enumerate(xs):
            mixed = sum(taps[:, 3 - back] * projected[t - back] for back in range(min(4, t + 1)))
            queries, keys, values = (mixed / (1 + torch.exp(-mixed))).split([G * D, G * D, H * Dv])
            a, b, z = (project(f"{at}.in_proj_{letter}", x) for letter in "abz")
            outputs = []
            for head, value in enumerate(values.view(H, Dv)):
                q, k = (each.view(G, D)[head // (H // G)] for each in (queries, keys))
                q, k = q / math.sqrt((q @ q + 1e-6) * D), k / math.sqrt(k @ k + 1e-6)
                rate = math.exp(weights[f"{at}.A_log"][head])
                alpha = (1 + math.exp(a[head] + weights[f"{at}.dt_bias"][head])) ** -rate
                correction = (value - alpha * states[head].T @ k) / (1 + math.exp(-b[head]))
                states[head] = alpha * states[head] + torch.outer(k, correction)
                outputs.append(norm(f"{at}.norm", states[head].T @ q, "rmsnorm"))
            yield torch.cat(outputs) * z / (1 + torch.exp(-z))

    def attention(at, xs, kind, owner):
        """`owner` is the name and the inputs of the layer whose keys and values are read, which may be this one."""
        qkv = [list(heads(at, x, owner[0], owner[1][t], 0 if kind == "nope" else t)) for t, x in enumerate(xs)]
        for t in range(len(xs)):
            seen = range(max(0, t + 1 - config.sliding_window) if kind == "local" else 0, t + 1)
            outputs = []
            for head, (query, _, _) in enumerate(qkv[t]):
                masses = {j: math.exp(query @ qkv[j][head][1] / math.sqrt(len(query))) for j in seen}
                outputs.append(sum(mass * qkv[j][head][2] for j, mass in masses.items()) / sum(masses.values()))
            yield torch.cat(outputs)

    xs = [weights["embed_tokens.weight"][token] for token in ids]
    if config.position == "learned":
        xs = [x + weights["embed_positions.weight"][t] for t, x in enumerate(xs)]
    pattern, owners = config.layer_pattern or ["local" if config.sliding_window else "global"], {}
    for layer in range(config.n_layers):
        at, kind = f"layers.{layer}", pattern[layer % len(pattern)]
        normed = [norm(f"{at}.input_layernorm", x) for x in xs]
        if layer < config.n_layers - config.share_kv:
            owners[kind] = (f"{at}.self_attn", normed)
        if kind == "deltanet":
            outputs = deltanet(f"{at}.self_attn", normed)
        else:
            outputs = attention(f"{at}.self_attn", normed, kind, owners[kind])
        for t, output in enumerate(outputs):
            xs[t] = xs[t] + project(f"{at}.self_attn.o_proj", output)
            xs[t] = xs[t] + experts(f"{at}.mlp", norm(f"{at}.post_attention_layernorm", xs[t]))
    head = weights.get("lm_head.weight", weights["embed_tokens.weight"])
    return torch.stack([head @ norm("norm", x) for x in xs])
