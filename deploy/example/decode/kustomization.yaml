apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../sidecar]
namePrefix: decode-
labels:
  - pairs: {kvferry/stage: decode}
    includeTemplates: true
    # Not every selector: the network policy must go on admitting the other stage.
    fields:
      - {kind: Deployment, path: spec/selector/matchLabels}
      - {kind: Service, path: spec/selector}
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: engine}
      spec:
        template:
          spec:
            containers:
              - name: engine
                env: [{name: KV_ROLE, value: kv_consumer}]
