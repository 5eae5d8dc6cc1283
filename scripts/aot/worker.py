"""What a worker process does. JAX is imported there only."""

from typing import Any

from aot.cases import Case


def run(case: Case) -> dict[str, Any]:
    import jax

    jax.config.update("jax_num_cpu_devices", case.devices)
    jax.config.update("jax_enable_compilation_cache", False)
    from aot.compiler import measure

    try:
        return measure(case)
    except Exception as error:  # reported as this case's result, so that the others still run
        return {"faults": [f"{type(error).__name__}: {' '.join(str(error).split()):.300}"]}
