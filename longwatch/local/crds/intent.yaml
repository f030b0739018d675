# For the intent controller.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: intents.ido.intel.com
spec:
  group: ido.intel.com
  scope: Namespaced
  names: {kind: Intent, plural: intents, shortNames: [i, ido], categories: [all]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [targetRef, objectives]
              properties:
                targetRef:
                  type: object
                  required: [name]
                  properties:
                    kind: {type: string, enum: [Deployment, ReplicaSet], default: Deployment}
                    name: {type: string}
                priority: {type: number, format: float, minimum: 0.01, maximum: 1.0, default: 0.01}
                active: {type: boolean, default: true}
                objectives:
                  type: array
                  minItems: 1
                  maxItems: 5
                  items:
                    type: object
                    required: [name, value, measuredBy]
                    properties:
                      name: {type: string}
                      value: {type: number, format: float}
                      measuredBy: {type: string}
                      tolerance: {type: number, format: float, minimum: 0.0, default: 0.0}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: kpiprofiles.ido.intel.com
spec:
  group: ido.intel.com
  scope: Namespaced
  names: {kind: KPIProfile, plural: kpiprofiles, shortNames: [kp, kpis], categories: [all]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [type]
              properties:
                type: {type: string, enum: [availability, latency, throughput, power]}
                description: {type: string}
                query: {type: string}
                props: {type: object, x-kubernetes-preserve-unknown-fields: true}
                minimize: {type: boolean, default: true}
            status:
              type: object
              properties:
                resolved: {type: boolean}
                reason: {type: string}
