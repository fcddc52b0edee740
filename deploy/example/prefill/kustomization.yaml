apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../sidecar]
namePrefix: prefill-
labels:
  - pairs: {kvferry/stage: prefill}
    includeTemplates: true
    # Not every selector: the network policy must go on admitting the other stage.
    fields:
      - {kind: Deployment, path: spec/selector/matchLabels}
      - {kind: Service, path: spec/selector}
