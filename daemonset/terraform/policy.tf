locals {
  source_policy = jsondecode(file("${path.module}/../iam-policy.json"))
  source_actions = distinct(flatten([
    for statement in local.source_policy.Statement : statement.Action if can(statement.Condition)
  ]))
  # As text, since a conditional cannot choose between objects of different shapes.
  source_statements = [for statement in local.source_policy.Statement : jsonencode(statement)]

  # Each statement gets one name, and gets it last, so a name that holds a placeholder's word stays as it is.
  cluster_statements = [
    for text in local.source_statements :
    replace(text, "CLUSTER", trimsuffix(trimprefix(jsonencode(var.cluster_name), "\""), "\"")) if !strcontains(text, "QUEUE")
  ]
  queue_statements = local.queue_name == null ? [] : [
    for text in local.source_statements :
    replace(replace(text, "PARTITION", local.partition), "QUEUE", local.queue_name) if strcontains(text, "QUEUE")
  ]

  by_arn = [
    {
      actions = [for action in local.source_actions : action if startswith(action, "autoscaling:")]
      # Escaped, so that a name cannot act as a wildcard or a variable.
      arns = [
        for name in values(local.groups) :
        "arn:${local.partition}:autoscaling:*:*:autoScalingGroup:*:autoScalingGroupName/${replace(name, "/[*?$]/", format("%s{%s}", "$$", "$0"))}"
        if var.name_groups_in_policy
      ]
    },
    {
      actions = [for action in local.source_actions : action if startswith(action, "elasticloadbalancing:")]
      arns    = var.load_balancer_arns
    },
    {
      actions = ["kms:Decrypt"]
      arns    = var.queue_kms_key_arn == null ? [] : [var.queue_kms_key_arn]
    },
  ]
  arn_statements = [
    for rights in local.by_arn :
    jsonencode({ Effect = "Allow", Action = rights.actions, Resource = rights.arns }) if length(rights.arns) > 0
  ]

  policy = jsonencode({
    Version   = local.source_policy.Version
    Statement = [for text in concat(local.cluster_statements, local.arn_statements, local.queue_statements) : jsondecode(text)]
  })
}

# IAM is global, and two regions may each have a cluster of this name.
resource "aws_iam_policy" "agents" {
  name   = "${local.name}-${local.region}"
  policy = local.policy
  tags   = local.tags

  lifecycle {
    precondition {
      condition     = length(replace(local.policy, "/\\s/", "")) <= 6144
      error_message = "The policy is over IAM's limit of 6,144 characters. Give the Auto Scaling groups the tag kubernetes.io/cluster/${var.cluster_name}=owned, and set name_groups_in_policy = false."
    }

    precondition {
      condition     = !var.create_queue || var.queue_arn == null
      error_message = "Set create_queue or queue_arn, not both."
    }

    precondition {
      condition     = var.queue_kms_key_arn == null || var.queue_arn != null
      error_message = "queue_kms_key_arn needs queue_arn. A queue that this module creates uses SQS's own key."
    }
  }
}

resource "aws_iam_role_policy_attachment" "agents" {
  for_each = var.roles

  role       = each.value
  policy_arn = aws_iam_policy.agents.arn
}
