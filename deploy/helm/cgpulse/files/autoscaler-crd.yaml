# Accepts the objects of crane, whose group and kind it has.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: effectiveverticalpodautoscalers.autoscaling.crane.io
  annotations:
    helm.sh/resource-policy: keep # Deleting a CRD deletes its objects.
spec:
  group: autoscaling.crane.io
  scope: Namespaced
  names:
    kind: EffectiveVerticalPodAutoscaler
    plural: effectiveverticalpodautoscalers
    singular: effectiveverticalpodautoscaler
    shortNames: [evpa]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Target, type: string, jsonPath: .spec.targetRef.name}
        - {name: Mode, type: string, jsonPath: .spec.updatePolicy.updateMode}
        - {name: CPU, type: string, jsonPath: ".status.recommendation.containerRecommendations[0].target.cpu"}
        - {name: Memory, type: string, jsonPath: ".status.recommendation.containerRecommendations[0].target.memory"}
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: Recommends CPU and memory for the containers of one workload, and can apply them to its pods.
          type: object
          properties:
            spec:
              type: object
              required: [targetRef]
              properties:
                targetRef:
                  description: A Deployment, StatefulSet, DaemonSet, ReplicaSet, Job or CronJob in this namespace.
                  type: object
                  required: [kind, name]
                  properties:
                    apiVersion: {type: string}
                    kind: {type: string}
                    name: {type: string}
                updatePolicy:
                  type: object
                  properties:
                    updateMode:
                      description: >-
                        Off, the default, only recommends. Initial also sizes new pods. Auto also resizes running
                        pods in place. InPlaceOrRecreate evicts those that cannot be, and Recreate always evicts.
                      type: string
                      enum: ["Off", Initial, Auto, InPlaceOrRecreate, Recreate]
                    minReplicas:
                      description: The ready pods that an eviction takes. Never fewer than 2.
                      type: integer
                      format: int32
                resourceEstimators:
                  description: The highest priority that has an answer wins. By default, Calibrated and OOM.
                  type: array
                  items:
                    type: object
                    properties:
                      type:
                        description: A built-in estimator, such as Calibrated or Percentile, or the name of an external one.
                        type: string
                      priority: {type: integer}
                      config:
                        type: object
                        additionalProperties: {type: string}
                resourcePolicy:
                  type: object
                  properties:
                    containerPolicies:
                      description: A container that none of these names is left alone.
                      type: array
                      items:
                        type: object
                        # crane's own example has fields here that belong a level down. A condition names them.
                        x-kubernetes-preserve-unknown-fields: true
                        properties:
                          containerName:
                            description: A container's name, or * for those without a policy of their own.
                            type: string
                          minAllowed: &quantities
                            type: object
                            additionalProperties:
                              x-kubernetes-int-or-string: true
                          maxAllowed: *quantities
                          controlledResources:
                            description: cpu, memory, or by default both.
                            type: array
                            items: {type: string}
                          controlledValues:
                            description: RequestsAndLimits, the default, keeps each limit in proportion to its request.
                            type: string
                            enum: [RequestsAndLimits, RequestsOnly]
                          scaleUpPolicy: &direction
                            type: object
                            properties:
                              mode: {type: string, enum: [Auto, "Off"], default: Auto}
                              stabilizationWindowSeconds:
                                description: How long after a resource's last change it may change this way.
                                type: integer
                                format: int32
                                default: 3600
                              metricThresholds:
                                description: The percentage of the current request that the target must pass.
                                type: object
                                additionalProperties:
                                  type: object
                                  properties:
                                    utilization: {type: integer, format: int32}
                          scaleDownPolicy: *direction
            status:
              type: object
              properties:
                recommendation: &recommendation
                  type: object
                  properties:
                    containerRecommendations:
                      type: array
                      items:
                        type: object
                        properties:
                          containerName: {type: string}
                          target: *quantities
                          uncappedTarget: *quantities
                          urgentBelow: *quantities
                          limitFloor: *quantities
                          mayLowerMemoryLimit: {type: boolean}
                          lowerBound: *quantities
                          upperBound: *quantities
                currentEstimators:
                  description: Each estimator's answer. Another controller may add an entry under a type of its own.
                  type: array
                  items:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    properties:
                      type: {type: string}
                      lastUpdateTime: {type: string, format: date-time, nullable: true}
                      recommendation: *recommendation
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      reason: {type: string}
                      message: {type: string}
                      observedGeneration: {type: integer, format: int64}
                      lastTransitionTime: {type: string, format: date-time}
