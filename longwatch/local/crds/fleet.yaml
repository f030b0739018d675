# Written by `longwatch crd`. To change it, edit the model and run that again.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: fleetrollouts.fleet.longwatch}
spec:
  group: fleet.longwatch
  scope: Namespaced
  names: {kind: FleetRollout, plural: fleetrollouts, singular: fleetrollout}
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - {name: State, type: string, jsonPath: .status.state}
    - {name: Done, type: string, jsonPath: .status.done}
    - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
    schema:
      openAPIV3Schema:
        description: Takes one NodeWright or Skyhook through the clusters of its namespace, in waves.
        type: object
        required: [spec]
        properties:
          apiVersion: {type: string}
          kind: {type: string}
          metadata: {type: object}
          spec:
            type: object
            required: [template, waves]
            properties:
              template: {description: The NodeWright or Skyhook to make on each cluster., type: object, x-kubernetes-preserve-unknown-fields: true}
              waves:
                description: Each waits for all before it.
                type: array
                maxItems: 64
                minItems: 1
                items:
                  type: object
                  required: [name, selector]
                  properties:
                    name: {type: string, pattern: '^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$'}
                    selector: {description: A label selector for the ClusterProfiles of this namespace., type: object,
                      x-kubernetes-preserve-unknown-fields: true}
                    maxConcurrent: {description: Clusters that are under way at once., type: integer, maximum: 1000,
                      minimum: 1, default: 1}
                    soak:
                      description: How long each cluster's nodes must stay Ready, such as 48h.
                      type: string
                      default: '0s'
                    approval: {description: Wait for `longwatch fleet approve` before it starts., type: boolean,
                      default: false}
                  x-kubernetes-preserve-unknown-fields: true
              exclude:
                description: The names of profiles to leave out.
                type: array
                items: {type: string, pattern: '^[-.a-z0-9]+$'}
                default: []
            x-kubernetes-preserve-unknown-fields: true
          status:
            type: object
            properties:
              observedGeneration: {type: integer, default: 0}
              run: {description: The generation that brought this template., type: integer, default: 0}
              templateHash: {type: string, default: ''}
              state:
                type: string
                enum: [complete, running, waiting, awaiting-approval, halted, invalid]
                default: waiting
              done: {type: string, default: ''}
              message: {type: string, default: ''}
              waves:
                type: array
                items:
                  type: object
                  required: [name, state]
                  properties:
                    name: {type: string}
                    state:
                      type: string
                      enum: [complete, running, waiting, awaiting-approval, halted, invalid, pending]
                    clusters:
                      type: array
                      items:
                        type: object
                        required: [name, uid, state]
                        properties:
                          name: {type: string}
                          uid: {description: That of the profile. A new profile is a new cluster., type: string}
                          state:
                            type: string
                            enum: [pending, interrupted, running, failed, done]
                          message: {type: string, default: ''}
                      default: []
                default: []
              leftAlone:
                description: The profiles that are in no wave.
                type: array
                items: {type: string}
                default: []
              deliveries:
                description: The object that was written to each cluster that is under way.
                type: object
                additionalProperties:
                  type: object
                  required: [receipt, uid, generation, hadFinalizer]
                  properties:
                    receipt: {description: The run and the profile's uid., type: string}
                    uid: {type: string}
                    generation: {type: integer}
                    hadFinalizer: {type: boolean}
                default: {}
              conditions:
                type: array
                items:
                  description: One aspect of an object's state, in the form of Kubernetes' own metav1.Condition.
                  type: object
                  required: [type, status, reason, lastTransitionTime]
                  properties:
                    type: {description: 'The aspect, in CamelCase, such as Ready.', type: string, maxLength: 316,
                      pattern: '^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])$'}
                    status:
                      description: Whether the condition holds.
                      type: string
                      enum: ['True', 'False', Unknown]
                    reason: {description: 'Why, in CamelCase.', type: string, maxLength: 1024, minLength: 1, pattern: '^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$'}
                    message: {description: 'The details, for a person.', type: string, maxLength: 32768, default: ''}
                    lastTransitionTime: {description: When the status last changed., type: string, format: date-time}
                    observedGeneration: {description: The metadata.generation that the condition is based on., type: integer,
                      minimum: 0}
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys: [type]
                default: []
