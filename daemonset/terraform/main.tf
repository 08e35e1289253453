data "aws_caller_identity" "current" {}
data "aws_partition" "current" {}
data "aws_region" "current" {}

locals {
  partition = data.aws_partition.current.partition
  region    = data.aws_region.current.region

  # A rule's name holds 64 characters. The hash keeps apart two clusters whose names are changed to the same text.
  slug = can(regex("^[A-Za-z0-9_-]{1,40}$", var.cluster_name)) ? var.cluster_name : format(
    "%s-%s", substr(replace(var.cluster_name, "/[^A-Za-z0-9_-]/", "-"), 0, 31), substr(sha256(var.cluster_name), 0, 8)
  )
  name = "lastcall-${local.slug}"
  tags = merge(var.tags, { "lastcall/cluster" = var.cluster_name, "lastcall/managed-by" = "terraform" })

  # By key and not by position, so that removing one group leaves the others' hooks alone.
  groups      = merge({ for name in var.auto_scaling_groups : name => name }, var.auto_scaling_groups_by_key)
  launch_hook = "lastcall-launch"
}

# It needs no notification target: IMDS and EventBridge both tell of a termination.
resource "aws_autoscaling_lifecycle_hook" "termination" {
  for_each = local.groups

  name                   = "lastcall"
  autoscaling_group_name = each.value
  lifecycle_transition   = "autoscaling:EC2_INSTANCE_TERMINATING"
  heartbeat_timeout      = 300
  default_result         = "CONTINUE"

  lifecycle {
    # Two resources would share one hook, and removing either would delete it.
    precondition {
      condition     = length([for name in values(local.groups) : name if name == each.value]) == 1
      error_message = "The Auto Scaling group ${each.value} is given twice."
    }

    precondition {
      condition     = !(contains(var.auto_scaling_groups, each.key) && contains(keys(var.auto_scaling_groups_by_key), each.key))
      error_message = "${each.key} is both a name in auto_scaling_groups and a key of auto_scaling_groups_by_key."
    }
  }
}

resource "aws_autoscaling_lifecycle_hook" "launch" {
  for_each = var.launch_hook_groups

  name                   = local.launch_hook
  autoscaling_group_name = lookup(local.groups, each.key, each.key)
  lifecycle_transition   = "autoscaling:EC2_INSTANCE_LAUNCHING"
  heartbeat_timeout      = 600
  # So that a broken lastcall stops no launch.
  default_result = "CONTINUE"

  lifecycle {
    precondition {
      condition     = contains(keys(local.groups), each.key)
      error_message = "launch_hook_groups has ${each.key}, which is neither in auto_scaling_groups nor a key of auto_scaling_groups_by_key."
    }
  }
}
