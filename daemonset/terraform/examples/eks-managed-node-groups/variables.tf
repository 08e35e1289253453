variable "cluster_name" {
  description = "An EKS cluster that exists."
  type        = string
}

variable "node_role_arn" {
  description = "The nodes' IAM role. For Pod Identity it needs eks-auth:AssumeRoleForPodIdentity, which AmazonEKSWorkerNodePolicy has."
  type        = string
}

variable "subnet_ids" {
  description = "The nodes' subnets."
  type        = list(string)
}
