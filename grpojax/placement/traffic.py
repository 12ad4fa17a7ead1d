"""Spending spare memory so that the trainer's devices exchange less."""

from dataclasses import replace

from grpojax.placement.memory import MemoryPlan

_LONG_ROW = 4096
"""In shorter rows, casting and gathering the weights outweighs what is gained here."""


def with_less_traffic(plan: MemoryPlan) -> MemoryPlan:
    """Give each host its own copy of the weights, and each device a frozen base, if they fit."""
    mesh, placement = plan.config.train.mesh, plan.placement
    if mesh.fsdp != "auto" or not plan.trains:
        return plan
    hosts, fsdp = placement.hosts, placement.mesh.fsdp
    if mesh.replica == "auto" and hosts > 1 and fsdp % hosts == 0:
        apart = replace(placement, mesh=replace(placement.mesh, replica=hosts, fsdp=fsdp // hosts))
        if _is_no_worse(copied := replace(plan, placement=apart).divided(), plan):
            plan = copied
    if plan.architecture.lora and plan.placement.trainer and plan.placement.mesh.sizes["fsdp"] > 1:
        whole = replace(plan, architecture=replace(plan.architecture, whole_base=True)).divided()
        # Rematerializing would cost more than the gathers that are saved.
        if _is_no_worse(whole, plan) and whole.choose()[1] in (False, plan.choose()[1]):
            plan = whole
    return plan


def _is_no_worse(new: MemoryPlan, old: MemoryPlan) -> bool:
    least = min(old.choose()[0], _LONG_ROW * old.placement.mesh.context)
    has_long_rows = not new.placement.trainer or new.choose()[0] >= least
    return new.fits() and has_long_rows and not new.engine.is_short_of_cache()
