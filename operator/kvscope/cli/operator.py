"""`kvscope operator`."""

import typer


def register(app: typer.Typer) -> None:
    app.command()(operator)


def operator() -> None:
    """Run the operator. Its settings are KVSCOPE_* variables; see docs/start/install.md."""
    import asyncio

    from kubernetes.aio.config import ConfigException
    from pydantic import ValidationError

    from kvscope.controllers.kube import ApiError
    from kvscope.controllers.leader import LeadershipLost
    from kvscope.controllers.root_key import InvalidRootKey
    from kvscope.controllers.run import CrdsMissing, run
    from kvscope.controllers.settings import Settings

    try:
        settings = Settings()
    except ValidationError as error:
        problems = (f"KVSCOPE_{str(e['loc'][0]).upper()}: {e['msg']}" for e in error.errors())
        raise SystemExit(f"error: {'; '.join(problems)}") from None
    try:
        asyncio.run(run(settings))
    except ConfigException as error:
        raise SystemExit(f"error: no cluster to talk to; set KUBECONFIG ({error})") from None
    except (ApiError, CrdsMissing, InvalidRootKey, LeadershipLost) as error:
        raise SystemExit(f"error: {error}") from None
