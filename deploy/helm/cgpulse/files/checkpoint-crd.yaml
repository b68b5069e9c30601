# A kind of its own, so that the controller needs no right to write ConfigMaps.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: usagecheckpoints.cgpulse.io
  annotations:
    helm.sh/resource-policy: keep # Deleting a CRD deletes its objects.
spec:
  group: cgpulse.io
  scope: Namespaced
  names:
    kind: UsageCheckpoint
    plural: usagecheckpoints
    singular: usagecheckpoint
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: What the controller has learned for the EffectiveVerticalPodAutoscaler of the same name.
          type: object
          required: [format, data]
          properties:
            format: {type: integer}
            data: {type: string, format: byte}
