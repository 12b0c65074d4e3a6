"""Each case is a function that gets a `schedule.Run`, and raises if Paceline is wrong."""

from . import compilers, deaths, devices, findings, hangs, launching, saves
from .case import Case

CASES = {
    it.name: it
    for module in (launching, hangs, deaths, saves, compilers, devices, findings)
    for it in vars(module).values()
    if isinstance(it, Case)
}
