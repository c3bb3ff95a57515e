"""Check both E-PAUP equations, and their SVD factors, against a dense float64 computation.

    attention   ΔW = Eᵀ P E,  P of V x V
    vocab       z' = z + W z,  W = E P Eᵀ,  P of d x d

The dense side forms P and W in full with numpy. The other side is what `epaup-tx publish` runs:
it reads an E-PAUP folder and a base's safetensors file, and never forms either.
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

VERIFIED = "E-PAUP embedding-driven projection and SVD factorization verified."
LAYER, HEAD, TABLE = "model.layers.0.self_attn.o_proj", "lm_head", "model.embed_tokens"


def errors(options: argparse.Namespace, folder: Path) -> Iterator[tuple[str, float]]:
    """Each claim with its relative error."""
    import numpy as np
    import torch

    from epaup.codec import expand
    from epaup.formats.safetensors import read_tensors, write_tensors
    from epaup.lora import CONFIG, PREFIX, WEIGHTS
    from epaup_tx.linalg import basis
    from epaup_tx.read import from_e_paup
    from epaup_tx.read.e_paup import state
    from epaup_tx.read.e_paup.settings import SCALE, Settings
    from epaup_tx.read.embedding import stored_embedding

    vocab, width, rank = options.vocab, options.width, options.rank
    normal = np.random.default_rng(options.seed).standard_normal

    def distance(found, expected):
        return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))

    def published(form, module, left, right, sides, frozen):
        """U and V of the stock LoRA for these coefficients, and its expansion if it has one."""
        keys = (f"{module}.left", f"{module}.right")
        saved = state.State(
            settings=Settings(form, rank, sides="both", guard=0),
            base=str(folder),
            table=state.Table(TABLE, vocab, e[vocab // 2].tolist()),
            targets=[module],
            transposed=False,
            sides=dict(zip(keys, map(state.Side, sides), strict=True)),
            coefficients=dict(zip(keys, map(torch.tensor, (left, right / SCALE)), strict=True)),
            frozen=frozen,
        )
        state.write_state(folder / form, saved)
        adapter = from_e_paup.from_folder(folder / form)
        config, tensors = json.loads(adapter.files[CONFIG]), read_tensors(adapter.files[WEIGHTS])
        a, b = (f"{PREFIX}{module}.lora_{letter}.weight" for letter in "AB")
        v = tensors[a].T.astype(float) * config["lora_alpha"] / config["r"]
        return tensors[b].astype(float), v, adapter.expansions.get(b)

    def factor_errors(form, u, v, dense):
        values = np.diag(np.linalg.svd(dense, compute_uv=False)[:rank])
        yield f"{form}: UᵀU holds the dense singular values", distance(u.T @ u, values)
        yield f"{form}: VᵀV holds the dense singular values", distance(v.T @ v, values)

    # Like a trained embedding, this one has a falling spectrum along no particular axes.
    spectrum = np.geomspace(1, 0.05, width)
    e = (normal((vocab, width)) * spectrum) @ np.linalg.qr(normal((width, width))).Q
    weights = {TABLE: e, HEAD: normal((vocab, width)), LAYER: normal((width, width))}
    weights = {f"{name}.weight": weight.astype(np.float32) for name, weight in weights.items()}
    (folder / "model.safetensors").write_bytes(write_tensors(weights))
    (folder / "config.json").write_text("{}")
    e, head = (weights[f"{name}.weight"].astype(float) for name in (TABLE, HEAD))
    embedding = stored_embedding(str(folder))

    a, b = normal((2, vocab, rank))
    y = np.linalg.svd(e, full_matrices=False).U
    for k in dict.fromkeys((width, options.k or max(1, width // 4))):
        # With k = d, cutting P to E's leading directions would change nothing.
        p = a @ b.T if k == width else y[:, :k] @ (y[:, :k].T @ (a @ b.T) @ y[:, :k]) @ y[:, :k].T
        dense, q = e.T @ p @ e, basis.directions(embedding, k)
        left, right = (q.T.astype(float) @ e.T @ side for side in (a, b))
        u, v, _ = published(
            "attention", LAYER, left, right, [state.BASIS] * 2, {state.BASIS: torch.tensor(q)}
        )
        yield f"attention, k = {k}: U Vᵀ = Eᵀ P E", distance(u @ v.T, dense)
        yield from factor_errors(f"attention, k = {k}", u, v, dense)
        lora = (e.T @ side for side in (a, b))
        u, v = basis.projector(stored_embedding(str(folder)), k)(LAYER, *lora)
        yield f"--project {k} of a LoRA gives the same", distance(u @ v.T, dense)

    a, b = normal((2, width, rank))
    w, hidden = e @ (a @ b.T) @ e.T, normal((width, 16))
    u, v, expansion = published("vocab", HEAD, a, head.T @ e @ b, [state.EMBEDDING, ""], {})
    yield "vocab: U Vᵀ h = E P Eᵀ z", distance(u @ (v.T @ hidden), w @ (head @ hidden))
    yield from factor_errors("vocab", u, v, w @ head)
    received = expand.decode(expand.encode(expansion), 4 * u.size, embedding)
    yield (
        "vocab: a receiver expands to U's very bytes",
        float(received.tobytes() != u.astype("<f4").tobytes()),
    )


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--vocab", type=int, default=2048, help="V (default 2048, at most 16384)")
    parser.add_argument("--width", type=int, default=128, help="d (default 128, at most 4096)")
    parser.add_argument("--rank", type=int, default=8, help="the rank of P (default 8)")
    parser.add_argument("--k", type=int, help="directions of E kept in the cut form (default d/4)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tolerance", type=float, default=1e-4, help="relative (default 1e-4)")
    options = parser.parse_args(arguments)
    if not (
        1 <= options.rank <= options.width <= min(options.vocab, 4096) and options.vocab <= 16384
    ):
        parser.error("the sizes must keep to 1 <= rank <= width <= vocab, and to their limits")
    if not (options.k is None or 1 <= options.k <= options.width) or options.seed < 0:
        parser.error("k must lie from 1 to the width, and the seed must not be negative")
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        os.environ["EPAUP_HOME"] = folder  # So the basis is computed, never taken from a cache.
        try:
            for claim, error in errors(options, Path(folder)):
                holds = error <= options.tolerance
                failed |= not holds
                print(f"{'ok  ' if holds else 'FAIL'}  {error:.1e}  {claim}")
        except ModuleNotFoundError as error:
            sys.exit(f"error: {error}\n  run `pip install '.[torch]'`, or use .venv/bin/python")
    print("The proof failed." if failed else VERIFIED)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
