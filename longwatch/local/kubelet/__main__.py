"""`python -m longwatch.local.kubelet KUBECONFIG PORT CERTIFICATE KEY`, as the stack starts it."""

import asyncio
import sys
from pathlib import Path

from longwatch.kube import Kube, KubeError
from longwatch.kube.backoff import Backoff
from longwatch.local.kubelet.api import serving_api
from longwatch.local.kubelet.sync import Kubelet


async def main(kubeconfig: str, port: str, certificate: str, key: str) -> None:
    # It is started beside the API server, so at first there is neither a certificate nor an answer.
    backoff = Backoff(0.1, 0.5)
    while True:
        try:
            async with await Kube.connect(kubeconfig) as kube:
                await kube.cluster_uid()
                kubelet = Kubelet(kube, int(port), Path(kubeconfig).with_name("hosts"))
                async with serving_api(kubelet, certificate, key):
                    await kubelet.run()
        except KubeError as error:
            print(error, flush=True)
            await backoff.wait()


asyncio.run(main(*sys.argv[1:]))
