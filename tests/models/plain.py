"""The paper's equations, one pair at a time, with nothing padded, skipped or shared."""

import math

import torch
from torch.nn import functional as F


def norm(x, layer):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + layer.eps).sqrt() * layer.weight + (
        layer.bias
    )


def through(x, blocks):
    for block in blocks:
        query, key, value = block.qkv(norm(x, block.norm1)).chunk(3, -1)
        heads = [
            (q @ k.T / q.shape[1] ** 0.5).softmax(-1) @ v
            for q, k, v in zip(
                *(t.chunk(block.heads, -1) for t in (query, key, value)), strict=True
            )
        ]
        x = x + block.proj(torch.cat(heads, -1))
        x = x + block.fc2(F.gelu(block.fc1(norm(x, block.norm2))))
    return x


def transformer(x, stack, first_block=0):
    return norm(through(x, stack.blocks[first_block:]), stack.norm)


def patches_of(image, side):
    corners = [
        (y, x) for y in range(0, image.shape[1], side) for x in range(0, image.shape[2], side)
    ]
    return torch.stack(
        [image[:, y : y + side, x : x + side].permute(1, 2, 0).flatten() for y, x in corners]
    )


def stems(encoder, image, ids, visible=None):
    """The text's and the image's states below the first fused block."""
    text, vision = encoder.text_embed, encoder.patch_embed
    w = text.words[ids] + text.positions[: len(ids)]
    v = vision.projection(patches_of(image, encoder.patch_size)) + vision.positions.flatten(0, 1)
    v = v if visible is None else v[visible]
    if encoder.embedding == 'paper':
        w, v = norm(w + text.modality, text.norm), norm(v + vision.modality, vision.norm)
    else:
        w = norm(w, text.norm) + text.modality
        v = torch.cat([vision.class_token[None], v]) + vision.modality
    apart = encoder.transformer.blocks[: -encoder.fusion_depth]
    return w if encoder.skip_text_stem else through(w, apart), through(v, apart)


def encode(encoder, image, ids, visible=None):
    """The states of the text, of MAE's class token if any, and of the visible patches."""
    w, v = stems(encoder, image, ids, visible)
    count = len(v) - (encoder.embedding != 'paper')
    states = transformer(torch.cat([w, v]), encoder.transformer, -encoder.fusion_depth)
    return states[: len(ids)], states[len(ids) : -count], states[-count:]


def reconstruction_error(head, image, class_token, states, visible, draws):
    target = patches_of(image, head.patch_size)
    if head.norm_pix:
        target = (target - target.mean(1, True)) / (target.var(1, keepdim=True) + 1e-6).sqrt()
    seen = dict(zip(visible, head.embed(states), strict=True))
    x = torch.stack([seen.get(index, head.mask_token) for index in range(len(target))])
    hidden = [index for index in draws.argsort().tolist() if index not in seen]
    decoded = hidden[: math.ceil(head.decode_ratio * len(hidden))]
    kept = sorted([*visible, *decoded])
    x = (x + head.positions.flatten(0, 1))[kept]
    x = torch.cat([head.embed(class_token) + head.class_position, x])
    pixels = head.predict(transformer(x, head.transformer))[len(class_token) :]
    return (pixels - target[kept])[[kept.index(index) for index in decoded]].square().mean()


def stem_contrastive_loss(head, stem_pairs):
    """InfoNCE both ways, between the centred projections of each stem's mean state."""
    texts, images = (
        torch.stack([head.sides[side](pair[part].mean(0)) for pair in stem_pairs])
        for part, side in ((0, 1), (1, 0))
    )
    cosines = F.cosine_similarity((images - images.mean(0))[:, None], texts - texts.mean(0), dim=-1)
    return -sum((head.scale * cosines).log_softmax(axis).diag().mean() for axis in (0, 1)) / 2


def pretraining_losses(model, images, samples, noise):
    mlm, mim, itm = model.mlm_head, model.mim_head, model.itm_head
    terms, stem_pairs = {'mlm': [], 'mim': [], 'itm': []}, []

    def tokenize(text, row, masked):
        tokens = model.tokenizer([text], 40)
        ids, words = tokens.ids[0].tolist(), tokens.word_ids[0].tolist()
        chosen = [
            at
            for at, word in enumerate(words)
            if masked and mlm and word >= 0
            if noise.choice[row, word if mlm.whole_word else at] < mlm.mask_ratio
        ]
        inputs = [model.tokenizer.mask_id if at in chosen else id_ for at, id_ in enumerate(ids)]
        return inputs, ids, chosen

    def visible_patches(draws):
        kept = int(len(draws) * (1 - mim.mask_ratio)) if mim else len(draws)
        return sorted(draws.argsort()[:kept].tolist())

    def matching_loss(text, matched):
        return -itm.classifier(itm.pooler(text[0])).log_softmax(-1)[int(matched)]

    def in_batch_loss(row, visible):
        """The image with its own caption, and with those of the next rows."""
        rows = [(row + step) % len(samples) for step in range(1 + model.negatives)]
        texts = [tokenize(samples[each].text, each, model.shared_pass)[0] for each in rows]
        own, *false = (encode(model.backbone, images[row], ids, visible)[0] for ids in texts)
        stem_pairs.append(stems(model.backbone, images[row], texts[0], visible))
        false_loss = sum(matching_loss(text, False) for text in false) / len(false)
        return (1 - itm.swap_ratio) * matching_loss(own, True) + itm.swap_ratio * false_loss

    for row, (image, sample) in enumerate(zip(images, samples, strict=True)):
        inputs, ids, chosen = tokenize(sample.text, row, masked=True)
        visible = visible_patches(noise.patches[row])
        text, class_token, patches = encode(model.backbone, image, inputs, visible)
        if mlm:
            log_p = mlm.classifier(mlm.transform(text)).log_softmax(-1)
            terms['mlm'] += [-log_p[at, ids[at]] for at in chosen]
        if mim:
            encoded = class_token, patches, visible, noise.patches[row]
            terms['mim'].append(reconstruction_error(mim, image, *encoded))
        if model.negatives:
            if not (model.shared_pass or model.backbone.has_deep_stems):
                visible = visible_patches(noise.matching_patches[row])
            terms['itm'].append(in_batch_loss(row, visible))
        elif itm:
            matched = bool(noise.swap[row] >= 0.5)
            if not (matched and model.shared_pass):
                caption = sample.text if matched else sample.false_text
                inputs = tokenize(caption, row, masked=model.shared_pass)[0]
                if not model.backbone.has_deep_stems:
                    visible = visible_patches(noise.matching_patches[row])
                text = encode(model.backbone, image, inputs, visible)[0]
            terms['itm'].append(matching_loss(text, matched))
    if model.stem_contrastive_head:
        terms['stem_contrastive'] = [stem_contrastive_loss(model.stem_contrastive_head, stem_pairs)]
    return {
        f'loss_{name}': getattr(model, f'{name}_head').loss_weight * torch.stack(values).mean()
        for name, values in terms.items()
        if values
    }


def gradients(model, loss):
    """Fails if a parameter goes unused, as DDP would."""
    names, parameters = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))
