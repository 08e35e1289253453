# These stand for your own node groups.
resource "aws_eks_node_group" "nodes" {
  for_each = { on-demand = "ON_DEMAND", spot = "SPOT" }

  cluster_name    = var.cluster_name
  node_group_name = each.key
  capacity_type   = each.value
  node_role_arn   = var.node_role_arn
  subnet_ids      = var.subnet_ids

  scaling_config {
    min_size     = 1
    desired_size = 2
    max_size     = 6
  }
}

module "lastcall" {
  source = "../.."

  cluster_name = var.cluster_name
  create_queue = true

  # EKS names a node group's Auto Scaling group only as it creates it.
  auto_scaling_groups_by_key = {
    for key, group in aws_eks_node_group.nodes : key => group.resources[0].autoscaling_groups[0].name
  }
}

resource "aws_iam_role" "lastcall" {
  name_prefix = "lastcall-"

  assume_role_policy = jsonencode({
    Version = "2012-10-17"
    Statement = [{
      Effect    = "Allow"
      Principal = { Service = "pods.eks.amazonaws.com" }
      # Pod Identity tags each session, and fails without the right to.
      Action = ["sts:AssumeRole", "sts:TagSession"]
    }]
  })
}

# Not through the module's `roles`, since this role's name is unknown until apply.
resource "aws_iam_role_policy_attachment" "lastcall" {
  role       = aws_iam_role.lastcall.name
  policy_arn = module.lastcall.policy_arn
}

# Leave it out if the cluster has it already.
resource "aws_eks_addon" "pod_identity" {
  cluster_name = var.cluster_name
  addon_name   = "eks-pod-identity-agent"

  # An add-on becomes active only once its pods can run.
  depends_on = [aws_eks_node_group.nodes]
}

resource "aws_eks_pod_identity_association" "lastcall" {
  cluster_name    = var.cluster_name
  namespace       = "lastcall"
  service_account = "lastcall"
  role_arn        = aws_iam_role.lastcall.arn
}
