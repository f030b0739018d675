# Written by `longwatch rbac --helm-values` from the controllers' declarations.
rbac:
  declared:
    cloudmap:
      watcher:
        namespaced:
        - apiGroups: ['']
          resources: [pods]
          verbs: [list, watch]
        - apiGroups: [appmesh.k8s.aws]
          resources: [virtualnodes]
          verbs: [list, watch]
      worker:
        cluster:
        - apiGroups: ['']
          resources: [nodes]
          verbs: [list]
        - apiGroups: [appmesh.k8s.aws]
          resources: [meshes]
          verbs: [get]
        namespaced:
        - apiGroups: ['']
          resources: [pods]
          verbs: [list]
        - apiGroups: ['']
          resources: [pods/status]
          verbs: [patch]
        - apiGroups: [appmesh.k8s.aws]
          resources: [virtualnodes]
          verbs: [get, patch]
        - apiGroups: [events.k8s.io]
          resources: [events]
          verbs: [create, patch]
    clusterprofile:
      watcher:
        cluster:
        - apiGroups: [cluster.open-cluster-management.io]
          resources: [managedclusters]
          verbs: [list, watch]
        - apiGroups: [cluster.open-cluster-management.io]
          resources: [managedclustersets]
          verbs: [list, watch]
        namespaced:
        - apiGroups: [cluster.open-cluster-management.io]
          resources: [managedclustersetbindings]
          verbs: [list, watch]
        - apiGroups: [multicluster.x-k8s.io]
          resources: [clusterprofiles]
          verbs: [list, watch]
      worker:
        cluster:
        - apiGroups: [cluster.open-cluster-management.io]
          resources: [managedclusters]
          verbs: [list]
        - apiGroups: [cluster.open-cluster-management.io]
          resources: [managedclustersets]
          verbs: [list]
        ownNamespaces:
        - apiGroups: ['']
          resources: [namespaces]
          verbs: [get]
        allNamespaces:
        - apiGroups: ['']
          resources: [namespaces]
          verbs: [get]
        namespaced:
        - apiGroups: [cluster.open-cluster-management.io]
          resources: [managedclustersetbindings]
          verbs: [list]
        - apiGroups: [events.k8s.io]
          resources: [events]
          verbs: [create, patch]
        - apiGroups: [multicluster.x-k8s.io]
          resources: [clusterprofiles]
          verbs: [create, delete, list, patch]
        - apiGroups: [multicluster.x-k8s.io]
          resources: [clusterprofiles/status]
          verbs: [patch]
    cordon:
      watcher:
        cluster:
        - apiGroups: ['']
          resources: [nodes]
          verbs: [list, watch]
        ownNamespaces:
        - apiGroups: ['']
          resources: [namespaces]
          verbs: [list, watch]
        allNamespaces:
        - apiGroups: ['']
          resources: [namespaces]
          verbs: [list, watch]
        namespaced:
        - apiGroups: [eviction-autoscaler.azure.com]
          resources: [evictionautoscalers]
          verbs: [list, watch]
        - apiGroups: [policy]
          resources: [poddisruptionbudgets]
          verbs: [list, watch]
      worker:
        cluster:
        - apiGroups: ['']
          resources: [nodes]
          verbs: [get]
        ownNamespaces:
        - apiGroups: ['']
          resources: [namespaces]
          verbs: [get]
        allNamespaces:
        - apiGroups: ['']
          resources: [namespaces]
          verbs: [get]
        namespaced:
        - apiGroups: ['']
          resources: [pods]
          verbs: [list]
        - apiGroups: ['']
          resources: [pods/status]
          verbs: [patch]
        - apiGroups: [events.k8s.io]
          resources: [events]
          verbs: [create, patch]
        - apiGroups: [eviction-autoscaler.azure.com]
          resources: [evictionautoscalers]
          verbs: [list, patch]
        - apiGroups: [policy]
          resources: [poddisruptionbudgets]
          verbs: [list]
    intent:
      watcher:
        namespaced:
        - apiGroups: [ido.intel.com]
          resources: [intents]
          verbs: [list, watch]
      worker:
        namespaced:
        - apiGroups: [events.k8s.io]
          resources: [events]
          verbs: [create, patch]
        - apiGroups: [ido.intel.com]
          resources: [intents]
          verbs: [get]
    skyhook:
      watcher:
        cluster:
        - apiGroups: ['']
          resources: [nodes]
          verbs: [list, watch]
        - apiGroups: [skyhook.nvidia.com]
          resources: [skyhooks]
          verbs: [list, watch]
      worker:
        cluster:
        - apiGroups: ['']
          resources: [nodes]
          verbs: [list, patch]
        - apiGroups: [skyhook.nvidia.com]
          resources: [skyhooks]
          verbs: [list]
        namespaced:
        - apiGroups: [events.k8s.io]
          resources: [events]
          verbs: [create, patch]
    surge:
      watcher:
        cluster:
        - apiGroups: ['']
          resources: [nodes]
          verbs: [list, watch]
        ownNamespaces:
        - apiGroups: ['']
          resources: [namespaces]
          verbs: [list, watch]
        allNamespaces:
        - apiGroups: ['']
          resources: [namespaces]
          verbs: [list, watch]
        namespaced:
        - apiGroups: [apps]
          resources: [deployments]
          verbs: [list, watch]
        - apiGroups: [autoscaling]
          resources: [horizontalpodautoscalers]
          verbs: [list, watch]
        - apiGroups: [eviction-autoscaler.azure.com]
          resources: [evictionautoscalers]
          verbs: [list, watch]
        - apiGroups: [keda.sh]
          resources: [scaledobjects]
          verbs: [list, watch]
        - apiGroups: [policy]
          resources: [poddisruptionbudgets]
          verbs: [list, watch]
      worker:
        cluster:
        - apiGroups: ['']
          resources: [nodes]
          verbs: [list]
        ownNamespaces:
        - apiGroups: ['']
          resources: [namespaces]
          verbs: [get]
        allNamespaces:
        - apiGroups: ['']
          resources: [namespaces]
          verbs: [get]
        namespaced:
        - apiGroups: ['']
          resources: [pods]
          verbs: [list]
        - apiGroups: [apps]
          resources: [deployments]
          verbs: [get, list, patch]
        - apiGroups: [apps]
          resources: [replicasets]
          verbs: [list]
        - apiGroups: [autoscaling]
          resources: [horizontalpodautoscalers]
          verbs: [list, patch]
        - apiGroups: [events.k8s.io]
          resources: [events]
          verbs: [create, patch]
        - apiGroups: [eviction-autoscaler.azure.com]
          resources: [evictionautoscalers]
          verbs: [create, delete, get, patch]
        - apiGroups: [eviction-autoscaler.azure.com]
          resources: [evictionautoscalers/status]
          verbs: [patch]
        - apiGroups: [keda.sh]
          resources: [scaledobjects]
          verbs: [list, patch]
        - apiGroups: [policy]
          resources: [poddisruptionbudgets]
          verbs: [get]
        - apiGroups: [policy]
          resources: [poddisruptionbudgets/finalizers]
          verbs: [update]
