"""Describe the current host for planning."""

import os
import platform

from manybuild.host import gpus
from manybuild.plan.axes import normalize_axis_value
from manybuild.plan.row import HostInfo


def get_host() -> HostInfo:
    arch = normalize_axis_value("arch", platform.machine())
    return HostInfo(arch=arch, environ=os.environ, detect_gpu_archs=gpus.list_nvidia_archs)
