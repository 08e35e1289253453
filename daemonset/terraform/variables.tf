variable "cluster_name" {
  description = "The cluster's name, as the tags of its Auto Scaling groups and load balancers have it."
  type        = string
  nullable    = false

  validation {
    condition     = var.cluster_name != ""
    error_message = "The cluster's name must not be empty."
  }
}

variable "auto_scaling_groups" {
  description = "Names of Auto Scaling groups that get the termination hook. They must be known when planning."
  type        = set(string)
  default     = []
  nullable    = false
}

variable "auto_scaling_groups_by_key" {
  description = "More Auto Scaling groups, each under a key of your choice. Their names may be unknown until apply."
  type        = map(string)
  default     = {}
  nullable    = false
}

variable "launch_hook_groups" {
  description = "The names or keys of those that also get the launch hook. Not for groups with a warm pool or control-plane nodes."
  type        = set(string)
  default     = []
  nullable    = false
}

variable "create_queue" {
  description = "Whether to create the cluster's queue of notices and its EventBridge rules."
  type        = bool
  default     = false
  nullable    = false
}

variable "queue_arn" {
  description = "A queue that you keep, with its own rules, in place of create_queue."
  type        = string
  default     = null

  validation {
    condition     = var.queue_arn == null || can(regex("^arn:[a-z-]+:sqs:[a-z0-9-]+:[0-9]{12}:[A-Za-z0-9_-]+$", var.queue_arn))
    error_message = "Give the ARN of a standard queue, such as arn:aws:sqs:eu-west-1:111122223333:notices."
  }
}

variable "queue_kms_key_arn" {
  description = "The customer-managed key of queue_arn, if it has one. The agents get kms:Decrypt on it."
  type        = string
  default     = null

  validation {
    condition     = var.queue_kms_key_arn == null || can(regex("^arn:[a-z-]+:kms:[a-z0-9-]+:[0-9]{12}:key/[A-Za-z0-9-]+$", var.queue_kms_key_arn))
    error_message = "Give the key's ARN. In an IAM policy, an alias or an ID grants nothing."
  }
}

variable "load_balancer_arns" {
  description = "ARNs of target groups and classic load balancers that have none of the cluster's tags."
  type        = list(string)
  default     = []
  nullable    = false

  validation {
    condition = alltrue([
      for arn in var.load_balancer_arns :
      can(regex("^arn:[a-z-]+:elasticloadbalancing:[a-z0-9-]+:[0-9]{12}:(targetgroup/[^/]+/[^/]+|loadbalancer/[^/]+)$", arn))
    ])
    error_message = "Give ARNs of target groups or classic load balancers. For an ALB or NLB, give those of its target groups."
  }
}

variable "name_groups_in_policy" {
  description = "Whether the policy covers the Auto Scaling groups by ARN. Without that, each needs one of the cluster's tags."
  type        = bool
  default     = true
  nullable    = false
}

variable "roles" {
  description = "Names of IAM roles to attach the policy to. They must be known when planning."
  type        = set(string)
  default     = []
  nullable    = false
}

variable "tags" {
  description = "More tags for the policy, the queue and the rules."
  type        = map(string)
  default     = {}
  nullable    = false
}
