locals {
  patterns = {
    for key, pattern in jsondecode(file("${path.module}/../event-rules.json")) : key => jsonencode(pattern) if var.create_queue
  }

  kept_queue = var.queue_arn == null ? null : regex(":sqs:(?P<region>.+):(?P<account>.+):(?P<name>.+)$", var.queue_arn)
  queue_name = var.create_queue ? local.name : try(local.kept_queue.name, null)
  queue_url = var.queue_arn == null ? one(aws_sqs_queue.notices[*].url) : format(
    "https://sqs.%s.%s/%s/%s",
    local.kept_queue.region, data.aws_partition.current.dns_suffix, local.kept_queue.account, local.kept_queue.name
  )
}

resource "aws_sqs_queue" "notices" {
  count = var.create_queue ? 1 : 0

  name                    = local.name
  sqs_managed_sse_enabled = true
  tags                    = local.tags

  # Whoever can send to the queue can drain any node, so only these rules may.
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [{
      Effect    = "Allow"
      Principal = { Service = "events.amazonaws.com" }
      Action    = "sqs:SendMessage"
      Resource  = "arn:${local.partition}:sqs:${local.region}:${data.aws_caller_identity.current.account_id}:${local.name}"
      Condition = { ArnEquals = { "aws:SourceArn" = [for rule in aws_cloudwatch_event_rule.notices : rule.arn] } }
    }]
  })
}

resource "aws_cloudwatch_event_rule" "notices" {
  for_each = local.patterns

  name          = "${local.name}-${each.key}"
  event_pattern = each.value
  tags          = local.tags
}

resource "aws_cloudwatch_event_target" "queue" {
  for_each = local.patterns

  rule      = aws_cloudwatch_event_rule.notices[each.key].name
  target_id = "lastcall"
  arn       = aws_sqs_queue.notices[0].arn
}
