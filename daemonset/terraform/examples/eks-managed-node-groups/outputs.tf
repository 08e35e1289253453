output "helm_values" {
  description = "The chart's values, as YAML."
  value       = module.lastcall.helm_values
}
