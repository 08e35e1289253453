"""An account with a cluster of 12 Auto Scaling groups, on moto: URL STEP [ARGUMENT]."""

import json
import sys
import urllib.request

import boto3

url, step, *arguments = sys.argv[1:]
session = boto3.Session("sandbox", "sandbox", region_name="eu-west-1")
scaling, events, iam, sqs = (session.client(name, endpoint_url=url) for name in ("autoscaling", "events", "iam", "sqs"))

CLUSTER = "shop.example.com"
OWNED = {f"kubernetes.io/cluster/{CLUSTER}": "owned"}
# Each with its size and its tags.
GROUPS = {
    f"nodes-a.{CLUSTER}": (2, OWNED),
    f"nodes-b.{CLUSTER}": (1, {"KubernetesCluster": CLUSTER}),
    f"control-plane.masters.{CLUSTER}": (1, {**OWNED, "k8s.io/role/control-plane": "1"}),
    "untagged": (1, {}),
    "by-cloudformation": (1, OWNED),
    "with-another-hook": (1, OWNED),
    "warm": (1, OWNED),
    "zero": (0, OWNED),
    "zero-by-autoscaler-tag": (0, {f"k8s.io/cluster-autoscaler/{CLUSTER}": "owned"}),
    "windows": (1, OWNED),
    "etcd": (1, OWNED),
    "left-out": (0, {**OWNED, "lastcall/skip": "true"}),
    "another-clusters": (1, {"kubernetes.io/cluster/shop-example-com": "owned"}),
}


def add_group(name, size=0, tags=OWNED):
    scaling.create_auto_scaling_group(
        AutoScalingGroupName=name,
        LaunchConfigurationName="nodes",
        MinSize=size,
        MaxSize=3,
        AvailabilityZones=["eu-west-1a"],
        Tags=[{"Key": key, "Value": value} for key, value in tags.items()],
    )


def create():
    scaling.create_launch_configuration(LaunchConfigurationName="nodes", ImageId="ami-0a", InstanceType="m5.large")
    for name, (size, tags) in GROUPS.items():
        add_group(name, size, tags)
    scaling.put_warm_pool(AutoScalingGroupName="warm", MinSize=1)
    for group, hook in (("by-cloudformation", "lastcall"), ("with-another-hook", "Terminate-LC-Hook")):
        scaling.put_lifecycle_hook(
            AutoScalingGroupName=group,
            LifecycleHookName=hook,
            LifecycleTransition="autoscaling:EC2_INSTANCE_TERMINATING",
            HeartbeatTimeout=900,
            DefaultResult="CONTINUE",
        )
    sqs.create_queue(QueueName="lastcall-shop-example-com", tags={"lastcall/cluster": "shop-example-com"})
    kept = sqs.create_queue(QueueName="kept", Attributes={"KmsMasterKeyId": "alias/notices"})["QueueUrl"]
    iam.create_role(RoleName="nodes", AssumeRolePolicyDocument="{}")
    groups = scaling.describe_auto_scaling_groups()["AutoScalingGroups"]
    instances = {group["AutoScalingGroupName"]: [one["InstanceId"] for one in group["Instances"]] for group in groups}
    return {"instances": instances, "kept": kept}


def show():
    def hooks(group):
        found = scaling.describe_lifecycle_hooks(AutoScalingGroupName=group)["LifecycleHooks"]
        fields = ("LifecycleHookName", "LifecycleTransition", "HeartbeatTimeout", "DefaultResult")
        return sorted(" ".join(str(hook[field]) for field in fields) for hook in found)

    def policy(found):
        version = iam.get_policy_version(PolicyArn=found["Arn"], VersionId=found["DefaultVersionId"])
        return {"version": found["DefaultVersionId"], "document": version["PolicyVersion"]["Document"]}

    groups = [group["AutoScalingGroupName"] for group in scaling.describe_auto_scaling_groups()["AutoScalingGroups"]]
    rules = [rule["Name"] for rule in events.list_rules()["Rules"]]
    return {
        "hooks": {group: hooks(group) for group in groups},
        "queues": sorted(queue.rsplit("/")[-1] for queue in sqs.list_queues()["QueueUrls"]),
        "rules": {name: len(events.list_targets_by_rule(Rule=name)["Targets"]) for name in rules},
        "policies": {found["PolicyName"]: policy(found) for found in iam.list_policies(Scope="Local")["Policies"]},
    }


def deliver(queue):
    """Returns how many messages a spot warning and an instance's start put in the queue."""
    entries = [
        {"Source": "aws.ec2", "DetailType": "EC2 Spot Instance Interruption Warning", "Detail": "{}"},
        {"Source": "aws.ec2", "DetailType": "EC2 Instance State-change Notification", "Detail": '{"state": "running"}'},
    ]
    events.put_events(Entries=entries)
    return len(sqs.receive_message(QueueUrl=queue, MaxNumberOfMessages=10, VisibilityTimeout=600)["Messages"])


def interrupt():
    """Leaves what a run would that had stopped between a rule and its target."""
    last = events.list_rules()["Rules"][-1]["Name"]
    events.remove_targets(Rule=last, Ids=["lastcall"])
    iam.delete_policy(PolicyArn=iam.list_policies(Scope="Local")["Policies"][0]["Arn"])
    for hook in scaling.describe_lifecycle_hooks(AutoScalingGroupName="zero")["LifecycleHooks"]:
        scaling.delete_lifecycle_hook(AutoScalingGroupName="zero", LifecycleHookName=hook["LifecycleHookName"])


def attach(arn):
    iam.attach_role_policy(RoleName="nodes", PolicyArn=arn)


def disown(queue):
    sqs.tag_queue(QueueUrl=queue, Tags={"lastcall/managed-by": "terraform"})


def add_user(denied):
    iam.create_user(UserName="limited")
    statements = [{"Effect": "Allow", "Action": "*"}, {"Effect": "Deny", "Action": denied.split(",")}]
    document = {"Version": "2012-10-17", "Statement": [{**statement, "Resource": "*"} for statement in statements]}
    iam.put_user_policy(UserName="limited", PolicyName="limited", PolicyDocument=json.dumps(document))
    key = iam.create_access_key(UserName="limited")["AccessKey"]
    return [key["AccessKeyId"], key["SecretAccessKey"]]


def enforce_after(count):
    """From then on moto checks signatures and policies."""
    request = urllib.request.Request(f"{url}/moto-api/reset-auth", count.encode(), {"Content-Type": "text/plain"})
    urllib.request.urlopen(request).close()


print(json.dumps(globals()[step](*arguments)))
