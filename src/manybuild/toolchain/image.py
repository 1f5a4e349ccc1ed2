"""Find the container engine, and resolve a `toolchain.image` to an image ID."""

import logging
import os
import shutil
from collections.abc import Callable
from contextlib import suppress

from manybuild.errors import UsageError, create_diagnosed_error
from manybuild.plan.recipe import Recipe
from manybuild.util import process
from manybuild.util.redaction import strip_url_credentials
from manybuild.util.run_cache import cache_per_run

_logger = logging.getLogger(__name__)

# Set for a manybuild process inside a container, which has no engine to query.
INSIDE_IMAGE_ENV_VAR = "MANYBUILD_INSIDE_IMAGE"
_ENGINES = ("podman", "docker")


def find_container_engine() -> str:
    configured_engine = os.environ.get("MANYBUILD_CONTAINER_ENGINE")
    if configured_engine and os.path.basename(configured_engine) not in _ENGINES:
        raise UsageError(
            f"MANYBUILD_CONTAINER_ENGINE is {configured_engine!r}", "Set it to podman or docker."
        )
    candidates = [configured_engine] if configured_engine else _ENGINES
    if engine_path := next(filter(None, map(shutil.which, candidates)), None):
        return engine_path
    raise create_diagnosed_error(
        "build-tool-missing",
        f"toolchain.image requires {configured_engine or 'podman or docker'}, which is not on PATH",
        "Install it, or exclude these variants with --only.",
    )


def needs_container(recipe: Recipe) -> bool:
    return bool(recipe.toolchain.image) and INSIDE_IMAGE_ENV_VAR not in os.environ


def get_image_identity(name: str) -> str:
    """Return the digest in `name`, or else its local image ID, without pulling the image."""
    return (
        os.environ.get(INSIDE_IMAGE_ENV_VAR) or name.partition("@")[2] or get_local_image_id(name)
    )


@cache_per_run
def get_local_image_id(name: str) -> str:
    """Return the ID of the local image `name`.

    The result is cached, so that all variants use one image even if the tag is reassigned during a
    run.
    """
    output = process.check_output(
        [find_container_engine(), "image", "inspect", "--format={{.Id}}", name]
    )
    return "sha256:" + output.strip().removeprefix("sha256:")


def ensure_image(name: str, on_pull: Callable[[], None] = lambda: None) -> str:
    """Return the ID of the image `name`, pulling it only if it is absent locally."""
    with suppress(process.CommandError):
        return get_local_image_id(name)
    _logger.info("pulling the image %s", strip_url_credentials(name))
    on_pull()
    try:
        process.check_output([find_container_engine(), "pull", "--quiet", name])
    except process.CommandError as error:
        engine_name = os.path.basename(find_container_engine())
        raise create_diagnosed_error(
            "network-failure",
            strip_url_credentials(
                "\n".join([f"cannot pull the image {name}", *error.details[-3:]])
            ),
            f"Check toolchain.image, and that `{engine_name} pull {name}` succeeds on this host.",
        ) from None
    return get_local_image_id(name)
