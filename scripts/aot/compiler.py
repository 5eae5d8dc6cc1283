"""Lowering one case, checking its text, and compiling it for a card."""

import re
import time
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies

from aot.cards import CARDS
from aot.cases import PRETRAINED, Case
from aot.programs import Program, program_of
from mmcap.distributed.devices import AXIS

_MATMUL = re.compile(r"stablehlo\.(?:dot_general|convolution).*")
_MOST_PROGRAM_BYTES = 1 << 20  # less than one of a pretrained model's matrices


def faults_in(text: str, case: Case) -> list[str]:
    """What is wrong with a lowered program."""
    matmuls = _MATMUL.findall(text)
    in_bfloat16 = [line for line in matmuls if "bf16>" in line]
    exact = [line for line in matmuls if "HIGHEST" in line]
    faults = []
    # The pretrained models need barriers on a GPU. Any that is meant for a CPU shows on a TPU too.
    if "optimization_barrier" in text and (case.model not in PRETRAINED or case.target == "tpu"):
        faults.append("it has an optimisation barrier")
    if case.precision == "default" and exact:
        faults.append("it does not leave the precision to JAX")
    if case.precision != "default" and len(exact) + len(in_bfloat16) < len(matmuls):
        faults.append("it lets the device round a float32 matmul")
    if (case.precision == "bfloat16") != bool(in_bfloat16):
        faults.append(f"it has {len(in_bfloat16)} matmuls in bfloat16")
    if (case.program in ("train", "seeds") and case.devices > 1) != ("all_reduce" in text):
        faults.append("its devices should communicate only to sum the gradients")
    return faults


def _kernels(hlo: str) -> int:
    """The fusions, library calls, sorts and copies. Those of a loop's body count once."""
    fused = set(re.findall(r" fusion\(.*calls=(%[\w.-]+)", hlo))
    computations = re.findall(r"^(?:ENTRY )?(%[\w.-]+) (.*?)^}", hlo, re.MULTILINE | re.DOTALL)
    launched = "".join(body for name, body in computations if name not in fused)
    return len(re.findall(r" (?:fusion|custom-call|sort|copy)\(", launched))


def _compiled(exported: jax.export.Exported, program: Program, case: Case) -> Any:
    cards = topologies.get_topology_desc(
        platform="cuda",
        target_config=CARDS[case.target].target_config(),
        topology=f"1x1x{case.devices}",
    )
    mesh = jax.sharding.Mesh(np.array(cards.devices), (AXIS,))

    def placed(tree: Any, spec: jax.P) -> list[jax.ShapeDtypeStruct]:
        sharding, shapes = jax.NamedSharding(mesh, spec), jax.eval_shape(lambda x: x, tree)
        return [x.update(sharding=sharding) for x in jax.tree.leaves(shapes)]

    leaves = placed(program.shared, jax.P()) + placed(program.batch, jax.P(AXIS))
    donated = range(len(jax.tree.leaves(program.shared[0])) if program.donates else 0)
    flat = jax.jit(
        lambda *leaves: exported.call(*exported.in_tree.unflatten(leaves)[0]),
        donate_argnums=tuple(donated),
    )
    return flat.lower(*leaves).compile()


def measure(case: Case) -> dict[str, Any]:
    """This process must have as many CPU devices as the case, which stand in while tracing."""
    program, start = program_of(case), time.process_time()
    platform = "tpu" if case.target == "tpu" else "cuda"
    exported = jax.export.export(jax.jit(program.function), platforms=[platform])(
        *program.shared, program.batch
    )
    found: dict[str, Any] = {"faults": faults_in(exported.mlir_module(), case)}
    is_large = len(exported.mlir_module_serialized) > _MOST_PROGRAM_BYTES
    # Required words and sampling have constant tables over the tokens.
    if case.model in PRETRAINED and case.program not in ("required", "sample") and is_large:
        found["faults"].append("it is so large that a weight must be a constant of it")
    if platform == "cuda":
        compiled = _compiled(exported, program, case)
        found["kernels"] = _kernels(hlo := compiled.as_text())
        found["scratch_bytes"] = compiled.memory_analysis().temp_size_in_bytes
        found["argument_bytes"] = compiled.memory_analysis().argument_size_in_bytes
        if re.search(r" (all-gather|all-to-all|collective-permute)(-start)?\(", hlo):
            found["faults"].append("it moves rows between devices")
    return found | {"cpu_seconds": time.process_time() - start}
