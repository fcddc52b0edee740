# A graph for Dynamo's operator. docs/guides/deployment.md has the command that builds its image.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../common, graph.yaml]
configurations: [references.yaml]
patches:
  # Workers choose the ports on which the frontend calls them.
  - target: {kind: NetworkPolicy}
    patch: |
      - op: add
        path: /spec/ingress/-
        value:
          from:
            - podSelector:
                matchLabels: {nvidia.com/dynamo-graph-deployment-name: kvferry}
      - {op: add, path: /spec/ingress/2/ports/-, value: {port: 9090}}
