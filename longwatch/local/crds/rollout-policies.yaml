# For the rollout controller, which checks the budgets, strategies and compartments itself.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: deploymentpolicies.skyhook.nvidia.com
spec:
  group: skyhook.nvidia.com
  scope: Cluster
  names: {kind: DeploymentPolicy, plural: deploymentpolicies}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [default]
              x-kubernetes-preserve-unknown-fields: true
              properties:
                resetBatchStateOnCompletion: {type: boolean, default: true}
                default: {type: object, required: [strategy], x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: deploymentpolicies.nodewright.nvidia.com
spec:
  group: nodewright.nvidia.com
  scope: Cluster
  names: {kind: DeploymentPolicy, plural: deploymentpolicies}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [default]
              x-kubernetes-preserve-unknown-fields: true
              properties:
                resetBatchStateOnCompletion: {type: boolean, default: true}
                default: {type: object, required: [strategy], x-kubernetes-preserve-unknown-fields: true}
