# Turns on reuse and the node's cache. Add it to your outermost overlay, where no prefix changes the
# Service's name, and before ../one-container. Raise the size and the memory requests together.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [service.yaml]
patches:
  - target: {kind: ConfigMap, name: ".*kvferry"}
    patch: |
      - {op: add, path: /data/KVFERRY_CACHE_SIZE, value: 4GiB}
      - {op: add, path: /data/KVFERRY_REUSE_FROM, value: "kvferry-peers:7400"}
  - target: {kind: Deployment, labelSelector: app=engine}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: any}
      spec:
        template:
          metadata:
            labels: {kvferry/cache: "true"}
          spec:
            initContainers:
              - name: kvferry
                resources:
                  requests: {memory: 5Gi}
            containers:
              - name: engine
                env: [{name: KV_REUSE, value: "true"}]
  - target: {kind: DaemonSet, labelSelector: app=kvferry}
    patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata: {name: any}
      spec:
        template:
          metadata:
            labels: {kvferry/cache: "true"}
          spec:
            containers:
              - name: kvferry
                resources:
                  requests: {memory: 5Gi}
