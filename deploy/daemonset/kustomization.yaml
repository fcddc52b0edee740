# One sidecar for all the engines of a node. docs/guides/deployment.md has what their pods need.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../common, daemonset.yaml]
patches:
  # Traffic to a host port may arrive from a node's address. Narrow these to your nodes' networks.
  - target: {kind: NetworkPolicy}
    patch: |
      - op: add
        path: /spec/ingress/-
        value:
          from: [{ipBlock: {cidr: 10.0.0.0/8}}, {ipBlock: {cidr: "fd00::/8"}}]
          ports: [{port: 7400}]
