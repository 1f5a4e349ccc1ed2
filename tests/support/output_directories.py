"""Synthetic output directories of any size, written without building."""

import itertools
import random

from manybuild.artifacts import build_record, manifest
from manybuild.errors import Finding
from manybuild.plan.axes import format_variant_id
from manybuild.util.versioned_file import write_json

START_TIME = 1_800_000_000.0
STEP_TIME_FRACTIONS = {
    "toolchain": 0.06,
    "requirements": 0.04,
    "build": 0.65,
    "package": 0.1,
    "test": 0.15,
}


class FakeOutputDirectory:
    def __init__(self, path, project="tiny"):
        self.path, self.project = path, project

    def write_matrix_table(self, rows, skipped=()):
        skipped_records = [
            build_record.SkippedRecord(axes=axes, reason=reason) for axes, reason in skipped
        ]
        variants = {format_variant_id(axes): axes for axes in rows}
        table = build_record.MatrixTable(
            project=self.project, variants=variants, skipped=skipped_records
        )
        write_json(build_record.get_table_path(self.path), table)

    def _write_record(self, axes, start_offset, seconds, steps, **record_fields):
        start_times = itertools.accumulate(
            (STEP_TIME_FRACTIONS[name] * seconds for name in steps),
            initial=START_TIME + start_offset,
        )
        step_records = [
            build_record.StepRecord(
                name=name, start_time=start, seconds=STEP_TIME_FRACTIONS[name] * seconds
            )
            for name, start in zip(steps, start_times, strict=False)
        ]
        entry = build_record.BuildRecord(
            project=self.project,
            id=format_variant_id(axes),
            axes=axes,
            seconds=sum(step.seconds for step in step_records),
            steps=step_records,
            **record_fields,
        )
        write_json(build_record.get_record_path(self.path, entry.id), entry)
        (self.path / f"logs/{entry.id}.log").touch()
        return entry

    def add_failed_variant(
        self, axes, *, start_offset=0, seconds=10, error="the build failed", findings=(), log_end=()
    ):
        record_fields = {"error": error, "findings": list(findings), "log_end": list(log_end)}
        return self._write_record(
            axes,
            start_offset,
            seconds,
            list(STEP_TIME_FRACTIONS)[:3],
            status="failed",
            **record_fields,
        )

    def add_built_variant(
        self,
        axes,
        *,
        start_offset=0,
        seconds=10,
        tests=None,
        size_breakdown=None,
        size=10,
        **record_fields,
    ):
        variant = format_variant_id(axes)
        name = f"{self.project}-1.0+{variant}.whl"
        entry = self._write_record(
            axes,
            start_offset,
            seconds,
            STEP_TIME_FRACTIONS,
            status="built",
            artifacts=[name],
            **record_fields,
        )
        with (self.path / name).open("wb") as file:
            file.truncate(size)
        results = {"verify.floor": "passed", "verify.abi3": "not run", "install": "passed"}
        artifact_manifest = manifest.Manifest(
            manybuild="0",
            project=self.project,
            artifact=manifest.ArtifactRecord(
                file=name, sha256="", size=size, size_breakdown=size_breakdown or {}
            ),
            sibling_files=[name],
            identity="",
            variants={variant: ""},
            recipe={"axes": axes},
            sources=manifest.SourceRecord(sha256="", commit="5ca1ab1e" * 5, dirty=False),
            toolchain={},
            backend_requires=[],
            build_requirements=[],
            tests=[
                manifest.TestRecord(variant=variant, name=test, result=result, seconds=0)
                for test, result in (results | (tests or {})).items()
            ],
        )
        manifest.write_manifest(self.path, artifact_manifest)
        return entry


def expand_axes(**axes):
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def create_large_output(path):
    """Write 200 variants on five axes, from 12 concurrent builders, with every kind of result."""
    output, rng, next_start_times = (
        FakeOutputDirectory(path, "kernels"),
        random.Random(1),
        [0.0] * 12,
    )
    gpu_archs_by_accel = {
        "cpu": "",
        "cuda-12.6": "sm_70 sm_80 sm_90 compute_90",
        "cuda-12.8": "sm_70 sm_80 sm_90 sm_120 compute_120",
        "cuda-13.0": "sm_80 sm_90 sm_120 compute_120",
        "rocm-6.3": "gfx90a gfx942",
    }
    rows = expand_axes(
        python=["3.10", "3.11", "3.12", "3.13", "3.14", "3.14t"],
        accel=list(gpu_archs_by_accel),
        torch=["2.8", "2.9"],
        abi=["cxx11", "pre-cxx11"],
        blas=["openblas", "mkl"],
    )
    skipped = [a for a in rows if a["torch"] == "2.8" and a["python"].startswith("3.14")]
    rows = [axes for axes in rows if axes not in skipped]
    output.write_matrix_table(
        rows, [(axes, "torch 2.8 has no build for this Python") for axes in skipped]
    )
    for axes in rows[:-3]:
        builder_index, gpu_archs = (
            next_start_times.index(min(next_start_times)),
            gpu_archs_by_accel[axes["accel"]].split(),
        )
        times = {
            "start_offset": next_start_times[builder_index],
            "seconds": rng.uniform(40, 90) * (1 + len(gpu_archs)),
        }
        if (axes["accel"], axes["abi"], axes["blas"]) == ("cuda-13.0", "pre-cxx11", "mkl"):
            evidence = "812: ld: solve.o: undefined reference to `mkl::gemm(std::string const&)'"
            fix = "Build both sides with the same C++ ABI."
            finding = Finding(cause="cxx-abi-mismatch", evidence=evidence, fix=fix)
            entry = output.add_failed_variant(axes, findings=[finding], **times)
        elif axes is rows[77]:
            entry = output.add_failed_variant(
                axes, log_end=["[41/88] Generating kernels", "Bus"], **times
            )
        else:
            size_breakdown = {f"GPU code for {t}": rng.randrange(20, 60) * 10**6 for t in gpu_archs}
            size_breakdown |= {"CPU code and data": 24_000_000, "other files": 900_000}
            gpu_test_result = "passed" if axes["accel"].startswith("cuda") else "not run"
            cached_count = rng.randrange(70, 86)
            reused_count = 0 if axes["python"] == "3.10" else cached_count
            entry = output.add_built_variant(
                axes,
                tests={"test.command": "passed"}
                | ({"test.gpu-command": gpu_test_result} if gpu_archs else {}),
                size_breakdown=size_breakdown,
                size=sum(size_breakdown.values()) // 3,
                reused=reused_count,
                compiled=88 - reused_count,
                **times,
            )
        next_start_times[builder_index] += entry.seconds + 0.1
    return output
