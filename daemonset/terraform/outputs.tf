output "policy_arn" {
  description = "The agents' IAM policy."
  value       = aws_iam_policy.agents.arn
}

output "policy_json" {
  description = "The policy's text."
  value       = local.policy
}

output "queue_url" {
  description = "The queue that was created or kept, or null."
  value       = local.queue_url
}

output "helm_values" {
  description = "The chart's values, as YAML."
  value = yamlencode(merge(
    { clusterName = var.cluster_name },
    local.queue_url == null ? {} : { queueUrl = local.queue_url },
    length(var.launch_hook_groups) == 0 ? {} : { launchHook = local.launch_hook },
  ))
}
