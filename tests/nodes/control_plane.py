"""The local stack, with the parts of a control plane that only real kubelets need."""

from longwatch.local.servers import CONTROLLERS
from longwatch.local.stack import Stack

_MORE_CONTROLLERS = (
    "nodelifecycle,taint-eviction-controller,podgc,"
    "serviceaccount,root-ca-cert-publisher,"
    "persistentvolume-binder,pvc-protection,pv-protection"
)


class ControlPlane(Stack):
    """It taints nodes that are down, gives each pod its account's token and binds volumes."""

    def _prepare(self):
        super()._prepare()
        self._replace_flags("kube-apiserver", {"disable-admission-plugins": ""})
        flags = {"controllers": f"{CONTROLLERS},{_MORE_CONTROLLERS}", "root-ca-file": self.ca_file}
        self._replace_flags("kube-controller-manager", flags)

    def _replace_flags(self, name, flags):
        server = self._servers[name]
        kept = [word for word in server.command if word.partition("=")[0].removeprefix("--") not in flags]
        server.command = [*kept, *(f"--{flag}={value}" for flag, value in flags.items())]
