"""The `oidc` auth-provider, which kubernetes.aio implements."""

import asyncio

from longwatch.kube.auth.kubeconfig import Context
from longwatch.kube.errors import ConfigError

_TIMEOUT = 30.0


class Provider:
    def __init__(self, context: Context) -> None:
        provider = context.user["auth-provider"]
        if provider.get("name") != "oidc":
            raise ConfigError(
                f"{context.origin} uses auth-provider {provider.get('name')!r}, which is not supported: "
                "switch to its exec plugin, such as gke-gcloud-auth-plugin or kubelogin"
            )
        # Imported only for this rare case: it adds about 11 MiB and 0.3 s to a process.
        from kubernetes.aio.client.configuration import Configuration
        from kubernetes.aio.config.kube_config import KubeConfigLoader

        self._origin, self._new_settings = context.origin, Configuration
        self._loader = KubeConfigLoader(
            {
                "current-context": "only",
                "contexts": [{"name": "only", "context": {"cluster": "only", "user": "only"}}],
                "clusters": [{"name": "only", "cluster": {"insecure-skip-tls-verify": False}}],
                "users": [{"name": "only", "user": {"auth-provider": provider}}],
            }
        )

    async def token(self) -> str:
        """The id-token, renewed if it is about to expire. The kubeconfig is not rewritten."""
        settings = self._new_settings()
        try:
            async with asyncio.timeout(_TIMEOUT):
                await self._loader.load_and_set(settings)
        except Exception as error:
            # The library raises many types, and their text can quote the issuer's answer.
            raise ConfigError(
                f"cannot renew the oidc id-token of {self._origin} ({type(error).__name__}): log in again"
            ) from None
        return str(settings.api_key["BearerToken"]).removeprefix("Bearer ")
