# What ../terraform_on_moto.py applies. One root holds every case, since each command takes seconds to start.
terraform {
  required_providers {
    aws = { source = "hashicorp/aws" }
  }
}

variable "endpoint" { type = string }
variable "clusters" { type = any }
variable "late_groups" { type = map(string) }
variable "example" { default = false }
variable "malformed" { default = false }

provider "aws" {
  region = "eu-west-1"

  endpoints {
    autoscaling = var.endpoint
    eks         = var.endpoint
    events      = var.endpoint
    iam         = var.endpoint
    sqs         = var.endpoint
    sts         = var.endpoint
  }
}

# Its output is unknown until apply.
resource "terraform_data" "late" {
  for_each = var.late_groups
  input    = each.value
}

module "cluster" {
  source   = "../../daemonset/terraform"
  for_each = var.clusters

  cluster_name               = each.key
  auto_scaling_groups        = try(each.value.groups, null)
  auto_scaling_groups_by_key = { for key in try(each.value.late, []) : key => terraform_data.late[key].output }
  launch_hook_groups         = try(each.value.launch, null)
  create_queue               = try(each.value.create_queue, null)
  queue_arn                  = try(each.value.queue_arn, null)
  queue_kms_key_arn          = try(each.value.key, null)
  load_balancer_arns         = try(each.value.load_balancers, null)
  name_groups_in_policy      = try(each.value.name_groups, null)
  roles                      = try(each.value.roles, null)
}

# Apart from the others, since a refused variable would keep their preconditions from being checked.
module "malformed" {
  source   = "../../daemonset/terraform"
  for_each = toset(var.malformed ? ["a"] : [])

  cluster_name       = each.key
  queue_arn          = "arn:aws:sqs:eu-west-1:123456789012:${each.key}.fifo"
  queue_kms_key_arn  = "alias/${each.key}"
  load_balancer_arns = ["arn:aws:elasticloadbalancing:eu-west-1:123456789012:loadbalancer/app/${each.key}/0a1b"]
}

# Only planned, since moto has neither add-ons nor Pod Identity.
module "example" {
  source = "../../daemonset/terraform/examples/eks-managed-node-groups"
  count  = var.example ? 1 : 0

  cluster_name  = "example"
  node_role_arn = "arn:aws:iam::123456789012:role/nodes"
  subnet_ids    = ["subnet-0a"]
}

output "clusters" { value = module.cluster }
