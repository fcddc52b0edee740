# Prefill, decode and a router, with a cache: kubectl apply -k deploy/example
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [prefill, decode, router.yaml]
components: [../components/cache]
