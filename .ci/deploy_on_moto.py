"""Deploys the CloudFormation template on moto, with and without the queue, and sends events through its rules."""

import json
import sys
from pathlib import Path
from typing import Any

import boto3
from cfnlint.decode import cfn_yaml
from moto.server import ThreadedMotoServer

Event = tuple[str, str, dict[str, str]]

NOTICES: list[Event] = [
    ("aws.autoscaling", "EC2 Instance-terminate Lifecycle Action", {}),
    ("aws.ec2", "EC2 Spot Instance Interruption Warning", {}),
    ("aws.ec2", "EC2 Capacity Reservation Instance Interruption Warning", {}),
    ("aws.ec2", "EC2 Instance Rebalance Recommendation", {}),
    ("aws.ec2", "EC2 Instance State-change Notification", {"state": "stopping"}),
    ("aws.ec2", "EC2 Instance State-change Notification", {"state": "shutting-down"}),
    ("aws.health", "AWS Health Event", {"service": "EC2", "eventTypeCategory": "scheduledChange"}),
]
OTHER_NEWS: list[Event] = [
    ("aws.autoscaling", "EC2 Instance-launch Lifecycle Action", {}),
    ("aws.ec2", "EC2 Instance State-change Notification", {"state": "running"}),
    ("aws.health", "AWS Health Event", {"service": "RDS", "eventTypeCategory": "scheduledChange"}),
    ("aws.health", "AWS Health Event", {"service": "EC2", "eventTypeCategory": "issue"}),
]


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        sys.exit(f"{what}: found {found}, wanted {wanted}")


def check_hook(template: str) -> None:
    """moto skips lifecycle hooks in a stack, so this one is read from the template."""
    hook = cfn_yaml.loads(template)["Resources"]["Hook"]
    expect("the hook's condition", hook.get("Condition"), None)
    wanted = {
        "AutoScalingGroupName": {"Ref": "AutoScalingGroupName"},
        "LifecycleHookName": "lastcall",
        "LifecycleTransition": "autoscaling:EC2_INSTANCE_TERMINATING",
        "HeartbeatTimeout": 300,
        "DefaultResult": "CONTINUE",
    }
    expect("the hook", hook["Properties"], wanted)


def check_patterns(template: str, source: Path) -> None:
    patterns = {
        name.removesuffix("Rule").lower(): resource["Properties"]["EventPattern"]
        for name, resource in cfn_yaml.loads(template)["Resources"].items()
        if resource["Type"] == "AWS::Events::Rule"
    }
    expect(f"the template's patterns, beside {source}", patterns, json.loads(source.read_text()))


def deploy(stacks: Any, template: str, name: str, **values: str) -> dict[str, str]:
    parameters = [{"ParameterKey": key, "ParameterValue": value} for key, value in values.items()]
    stacks.create_stack(StackName=name, TemplateBody=template, Parameters=parameters)
    stack = stacks.describe_stacks(StackName=name)["Stacks"][0]
    expect(f"stack {name}", stack["StackStatus"], "CREATE_COMPLETE")
    return {output["OutputKey"]: output["OutputValue"] for output in stack.get("Outputs", [])}


def deliveries(events: Any, queues: Any, url: str, event: Event) -> int:
    source, kind, detail = event
    entry = {"Source": source, "DetailType": kind, "Detail": json.dumps({"instance-id": "i-0a", **detail})}
    expect("refused events", events.put_events(Entries=[entry])["FailedEntryCount"], 0)
    return len(queues.receive_message(QueueUrl=url, MaxNumberOfMessages=10, VisibilityTimeout=600).get("Messages", []))


def check_stacks(template: str, endpoint: str) -> None:
    session = boto3.Session("testing", "testing", region_name="eu-west-1")
    stacks, events, queues = (
        session.client(name, endpoint_url=endpoint) for name in ("cloudformation", "events", "sqs")
    )
    expect("outputs with no queue", deploy(stacks, template, "plain", AutoScalingGroupName="a"), {})
    expect("queues", queues.list_queues().get("QueueUrls", []), [])
    expect("rules", events.list_rules()["Rules"], [])

    url = deploy(stacks, template, "queued", AutoScalingGroupName="b", QueueName="lastcall")["QueueUrl"]
    for event in NOTICES + OTHER_NEWS:
        expect(f"messages for {event}", deliveries(events, queues, url, event), int(event in NOTICES))


def main() -> None:
    template = Path(sys.argv[1]).read_text()
    check_hook(template)
    check_patterns(template, Path(sys.argv[1]).with_name("event-rules.json"))
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        check_stacks(template, f"http://127.0.0.1:{server.get_host_and_port()[1]}")
    finally:
        server.stop()


if __name__ == "__main__":
    main()
