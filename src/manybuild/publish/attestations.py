"""Sign PEP 740 publish attestations with the CI job's identity, through Sigstore."""

import os
from collections.abc import Iterable
from pathlib import Path

lazy from pypi_attestations import Attestation, Distribution
lazy from sigstore.models import ClientTrustConfig
lazy from sigstore.oidc import IdentityToken
lazy from sigstore.sign import SigningContext

from manybuild.errors import ManybuildError
from manybuild.index.entries import IndexEntry
from manybuild.publish.trusted_publishing import (
    SIGSTORE_AUDIENCE,
    get_gitlab_variable,
    get_identity_token,
)

_OPT_OUT_VARIABLE = "UV_PUBLISH_NO_ATTESTATIONS"


def get_skip_reason() -> str | None:
    """Return why a job that uses trusted publishing cannot sign attestations, or None if it can."""
    if os.getenv(_OPT_OUT_VARIABLE, "").lower() not in ("", "0", "false", "no", "off"):
        return f"{_OPT_OUT_VARIABLE} is set"
    if os.getenv("GITHUB_ACTIONS"):
        return None
    # pypi-attestations verifies a GitLab publisher against the issuer gitlab.com alone.
    if os.getenv("CI_SERVER_HOST") != "gitlab.com":
        return "PyPI verifies GitLab attestations only from gitlab.com"
    variable = get_gitlab_variable(SIGSTORE_AUDIENCE)
    return None if os.getenv(variable) else f"the job has no identity token in {variable}"


def write_attestations(entries: Iterable[IndexEntry], directory: Path) -> dict[str, Path]:
    """Return the path of each entry's attestation, named as `uv publish` expects, by file name."""
    paths = {}
    try:
        trust_config = ClientTrustConfig.production()
        trust_config.force_tlog_version = 1  # PEP 740 has no field for the timestamps of Rekor v2.
        context = SigningContext.from_trust_config(trust_config)
        for entry in entries:
            # GitHub's tokens and Fulcio's certificates expire before a large release is signed.
            identity = IdentityToken(get_identity_token(SIGSTORE_AUDIENCE) or "")
            distribution = Distribution(name=entry.file, digest=entry.sha256)
            with context.signer(identity) as signer:
                attestation = Attestation.sign(signer, distribution)
            paths[entry.file] = directory / f"{entry.file}.publish.attestation"
            paths[entry.file].write_text(attestation.model_dump_json())
    except ManybuildError:
        raise
    except Exception as error:  # Sigstore, TUF and their HTTP clients share no base class.
        raise ManybuildError(
            f"cannot sign attestations, so nothing was uploaded: {error!r}",
            f"Rerun the job, or set {_OPT_OUT_VARIABLE}=1 to publish without attestations.",
        ) from None
    return paths
