# For the skyhook and rollout controllers. A package's other fields are stored but not checked.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: skyhooks.skyhook.nvidia.com
spec:
  group: skyhook.nvidia.com
  scope: Cluster
  names: {kind: Skyhook, plural: skyhooks}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Status, type: string, jsonPath: .status.status}
        - {name: Priority, type: integer, jsonPath: .spec.priority}
        - {name: Complete Nodes, type: string, jsonPath: .status.completeNodes}
        - {name: Packages, type: string, jsonPath: .status.packageList}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              properties:
                nodeSelectors: &selector
                  type: object
                  x-kubernetes-map-type: atomic
                  properties:
                    matchLabels: {type: object, additionalProperties: {type: string}}
                    matchExpressions:
                      type: array
                      items:
                        type: object
                        required: [key, operator]
                        properties:
                          key: {type: string}
                          operator: {type: string}
                          values: {type: array, items: {type: string}}
                podNonInterruptLabels: *selector
                interruptionBudget:
                  type: object
                  properties:
                    count: {type: integer, minimum: 0, nullable: true}
                    percent: {type: integer, minimum: 0, maximum: 100, nullable: true}
                priority: {type: integer, minimum: 1, default: 200}
                sequencing: {type: string, enum: [node, all], default: node}
                serial: {type: boolean, default: false}
                runtimeRequired: {type: boolean, default: false}
                autoTaintNewNodes: {type: boolean, default: false}
                deploymentPolicy: {type: string}
                deploymentPolicyOptions:
                  type: object
                  properties:
                    resetBatchStateOnCompletion: {type: boolean, default: true}
                additionalTolerations:
                  type: array
                  items:
                    type: object
                    properties:
                      key: {type: string}
                      operator: {type: string}
                      value: {type: string}
                      effect: {type: string}
                      tolerationSeconds: {type: integer, format: int64}
                packages:
                  type: object
                  additionalProperties:
                    type: object
                    required: [version, image]
                    x-kubernetes-preserve-unknown-fields: true
                    properties:
                      version: {type: string}
                      image: {type: string}
                      containerSHA: {type: string}
                      dependsOn: &strings {type: object, additionalProperties: {type: string}}
                      configMap: *strings
                      interrupt: &interrupt
                        type: object
                        required: [type]
                        properties:
                          type: {type: string, enum: [reboot, restartAllServices, service, noop]}
                          services: &list {type: array, items: {type: string}}
                      configInterrupts: {type: object, additionalProperties: *interrupt}
                      uninstall:
                        type: object
                        required: [enabled, apply]
                        properties:
                          enabled: {type: boolean, default: false}
                          apply: {type: boolean, default: false}
            status:
              type: object
              properties:
                status:
                  type: string
                  enum: [complete, in_progress, erroring, blocked, waiting, paused, disabled, unknown]
                observedGeneration: {type: integer, format: int64, minimum: 0}
                completeNodes: {type: string, default: 0/0}
                nodesInProgress: {type: integer, default: 0}
                packageList: {type: string, default: ""}
                nodeOrderOffset: {type: integer}
                nodeStatus: *strings
                nodeBootIds: *strings
                nodePriority: {type: object, additionalProperties: {type: string, format: date-time}}
                configUpdates: {type: object, additionalProperties: *list}
                nodeState:
                  type: object
                  additionalProperties:
                    type: object
                    additionalProperties:
                      type: object
                      required: [name, version, image, stage, state]
                      properties:
                        name: {type: string}
                        version: {type: string}
                        image: {type: string}
                        containerSHA: {type: string}
                        restarts: {type: integer, format: int32}
                        stage:
                          type: string
                          enum: [apply, upgrade, config, interrupt, post-interrupt, uninstall, uninstall-interrupt]
                        state: {type: string, enum: [complete, in_progress, skipped, erroring, unknown]}
                compartmentStatuses:
                  type: object
                  additionalProperties:
                    type: object
                    required: [matched, ceiling, inProgress, completed, progressPercent]
                    properties:
                      matched: {type: integer}
                      ceiling: {type: integer}
                      inProgress: {type: integer}
                      completed: {type: integer}
                      progressPercent: {type: integer}
                      batchState: {type: object, x-kubernetes-preserve-unknown-fields: true}
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, lastTransitionTime, reason, message]
                    properties:
                      type: {type: string, maxLength: 316}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      lastTransitionTime: {type: string, format: date-time}
                      reason: {type: string, minLength: 1, maxLength: 1024, pattern: "^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$"}
                      message: {type: string, maxLength: 32768}
                      observedGeneration: {type: integer, format: int64, minimum: 0}
