# An engine with its own sidecar. ../example makes a prefill and a decode from it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../common, engine.yaml]
