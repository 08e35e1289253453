"""Validates, applies and destroys the Terraform module with OpenTofu on moto. Its argument is the providers' folder."""

import hashlib
import json
import logging
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import boto3
import yaml
from deploy_on_moto import NOTICES, OTHER_NEWS, deliveries, expect
from moto.autoscaling.models import LifecycleHook
from moto.server import ThreadedMotoServer

CHECKOUT = Path(__file__).resolve().parent.parent
PATTERNS = json.loads((CHECKOUT / "daemonset/event-rules.json").read_text())
REGION, ACCOUNT = "eu-west-1", "123456789012"

# Too long for a rule's name, with dots, and with each of the policy's placeholders.
MAIN = "CLUSTER.QUEUE.PARTITION.production.k8s.example.com"
MAIN_NAME = f"lastcall-CLUSTER-QUEUE-PARTITION-product-{hashlib.sha256(MAIN.encode()).hexdigest()[:8]}"
KEPT = "k" * 40
NAMED = [*(f"nodes-{zone}.example.com" for zone in "abcde"), *(f"workers-{n}" for n in range(4)), "odd*?$name"]
LATE = {"on-demand": "eks-on-demand-0a1b", "spot": "eks-spot-2c3d"}
GROUPS = NAMED + list(LATE.values())
LOAD_BALANCERS = [
    f"arn:aws:elasticloadbalancing:{REGION}:{ACCOUNT}:{name}" for name in ("targetgroup/web/0a1b", "loadbalancer/old")
]
KEY = f"arn:aws:kms:{REGION}:{ACCOUNT}:key/0a1b-2c3d"
KEPT_QUEUE = f"arn:aws:sqs:{REGION}:{ACCOUNT}:kept"
ROLES = ["control-plane", "nodes"]
CLUSTERS: dict[str, dict[str, object]] = {
    MAIN: {
        "groups": NAMED,
        "late": list(LATE),
        "launch": [NAMED[0], "spot"],
        "create_queue": True,
        "load_balancers": LOAD_BALANCERS,
        "roles": ROLES,
    },
    KEPT: {"queue_arn": KEPT_QUEUE, "key": KEY},
    "plain": {"groups": ["tagged"], "name_groups": False},
}
MISTAKES: dict[str, dict[str, object]] = {
    "not both": {"create_queue": True, "queue_arn": KEPT_QUEUE},
    "needs queue_arn": {"key": KEY},
    "launch_hook_groups has other": {"launch": ["other"]},
    "is given twice": {"groups": [LATE["spot"]], "late": ["spot"]},
    "is both a name": {"groups": ["spot"], "late": ["spot"]},
    "over IAM's limit": {"groups": [letter * 255 for letter in "abcdefghijkl"]},
}
# For what the module `malformed` is given.
REFUSALS = ["an alias or an ID grants nothing", "ARN of a standard queue", "those of its target groups"]


class Tofu:
    def __init__(self, scratch: Path, mirror: Path, endpoint: str) -> None:
        for folder in ("daemonset", ".ci/terraform"):
            shutil.copytree(CHECKOUT / folder, scratch / folder)
        self.root, self.endpoint = scratch / ".ci/terraform", endpoint
        # With a mirror and no `direct`, no registry is asked.
        (scratch / "tofurc").write_text(f'provider_installation {{\n  filesystem_mirror {{ path = "{mirror}" }}\n}}\n')
        (self.provider,) = mirror.glob("*/hashicorp/aws/*/*/terraform-provider-aws*")
        self.environment = {
            "HOME": str(scratch),
            "TMPDIR": str(scratch),
            "TF_CLI_CONFIG_FILE": str(scratch / "tofurc"),
            "TF_INPUT": "0",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": endpoint,
            # These save processor time.
            "GOGC": "off",
            "GOMEMLIMIT": "1500MiB",
            "GOMAXPROCS": "1",
            "TF_LOG_SDK": "off",
            "TF_LOG_PROVIDER_AWS": "off",
        }

    @contextmanager
    def shared_provider(self) -> Iterator[None]:
        """Otherwise each command hashes the provider's 1.3 GB and starts it several times."""
        with subprocess.Popen(
            [self.provider, "-debug"],
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        ) as provider:
            try:
                line = next(line for line in provider.stdout or [] if "TF_REATTACH_PROVIDERS=" in line)
                (address,) = json.loads(line.split("'")[1]).values()
                self.environment["TF_REATTACH_PROVIDERS"] = json.dumps({"hashicorp/aws": address})
                yield
            finally:
                provider.kill()

    def configure(self, clusters: object, **switches: bool) -> None:
        values = {"endpoint": self.endpoint, "clusters": clusters, "late_groups": LATE, **switches}
        (self.root / "terraform.tfvars.json").write_text(json.dumps(values))

    def run(self, *arguments: str, status: int = 0) -> str:
        command = [shutil.which("tofu") or "tofu", *arguments, "-no-color"]
        done = subprocess.run(command, cwd=self.root, env=self.environment, capture_output=True, text=True, check=False)
        expect(f"{done.stdout}{done.stderr}\nthe status of tofu {arguments[0]}", done.returncode, status)
        return done.stdout

    def plan(self, kind: str, status: int = 0) -> list[Any]:
        messages = map(json.loads, self.run("plan", "-json", "-refresh=false", status=status).splitlines())
        return [message for message in messages if message["type"] == kind]


class Account:
    def __init__(self, endpoint: str) -> None:
        session = boto3.Session("testing", "testing", region_name=REGION)
        self.scaling, self.events, self.iam, self.queues = (
            session.client(name, endpoint_url=endpoint) for name in ("autoscaling", "events", "iam", "sqs")
        )

    def populate(self) -> None:
        self.scaling.create_launch_configuration(LaunchConfigurationName="a", ImageId="ami-0a", InstanceType="m5.large")
        for name in [*GROUPS, "tagged"]:
            self.scaling.create_auto_scaling_group(
                AutoScalingGroupName=name,
                LaunchConfigurationName="a",
                MinSize=0,
                MaxSize=1,
                AvailabilityZones=[f"{REGION}a"],
            )
        trust = {"Effect": "Allow", "Principal": {"Service": "ec2.amazonaws.com"}, "Action": "sts:AssumeRole"}
        for name in ROLES:
            self.iam.create_role(RoleName=name, AssumeRolePolicyDocument=json.dumps({"Statement": [trust]}))
        self.queues.create_queue(QueueName="kept")

    def hooks(self, group: str) -> dict[str, tuple[str, int, str]]:
        return {
            hook["LifecycleHookName"]: (hook["LifecycleTransition"], hook["HeartbeatTimeout"], hook["DefaultResult"])
            for hook in self.scaling.describe_lifecycle_hooks(AutoScalingGroupName=group)["LifecycleHooks"]
        }

    def attached(self, role: str) -> list[str]:
        policies = self.iam.list_attached_role_policies(RoleName=role)["AttachedPolicies"]
        return [policy["PolicyArn"] for policy in policies]

    def contents(self) -> dict[str, object]:
        return {
            "hooks": [self.hooks(group) for group in [*GROUPS, "tagged"]],
            "queues": self.queues.list_queues().get("QueueUrls"),
            "rules": self.events.list_rules()["Rules"],
            "policies": self.iam.list_policies(Scope="Local")["Policies"],
            "attachments": [self.attached(role) for role in ROLES],
        }


def expect_tags(what: str, found: list[dict[str, str]], cluster: str) -> None:
    wanted = {"lastcall/cluster": cluster, "lastcall/managed-by": "terraform"}
    expect(f"the tags of {what}", {tag["Key"]: tag["Value"] for tag in found}, wanted)


def check_hooks(account: Account) -> None:
    for group in [*GROUPS, "tagged"]:
        wanted = {"lastcall": ("autoscaling:EC2_INSTANCE_TERMINATING", 300, "CONTINUE")}
        if group in (NAMED[0], LATE["spot"]):
            wanted["lastcall-launch"] = ("autoscaling:EC2_INSTANCE_LAUNCHING", 600, "CONTINUE")
        expect(f"the hooks of {group}", account.hooks(group), wanted)


def allow(actions: list[str], resources: list[str]) -> dict[str, object]:
    return {"Effect": "Allow", "Action": actions, "Resource": resources}


def check_policies(account: Account, outputs: Any) -> None:
    *shared, queue = json.loads((CHECKOUT / "daemonset/iam-policy.json").read_text())["Statement"]
    hook_writes, target_writes = shared[1]["Action"][:2], shared[1]["Action"][2:]
    prefix = "arn:aws:autoscaling:*:*:autoScalingGroup:*:autoScalingGroupName/"
    groups = sorted(prefix + name.replace("*?$", "${*}${?}${$}") for name in GROUPS)
    added = {
        MAIN: [
            allow(hook_writes, groups),
            allow(target_writes, sorted(LOAD_BALANCERS)),
            allow(queue["Action"], [f"arn:aws:sqs:*:*:{MAIN_NAME}"]),
        ],
        KEPT: [allow(["kms:Decrypt"], [KEY]), allow(queue["Action"], ["arn:aws:sqs:*:*:kept"])],
        "plain": [],
    }
    for cluster, statements in added.items():
        name = MAIN_NAME if cluster == MAIN else f"lastcall-{cluster}"
        arn = outputs[cluster]["policy_arn"]
        expect("the policy", arn, f"arn:aws:iam::{ACCOUNT}:policy/{name}-{REGION}")
        found = account.iam.get_policy_version(PolicyArn=arn, VersionId="v1")["PolicyVersion"]["Document"]["Statement"]
        for statement in found[len(shared) :]:
            statement["Resource"].sort()
        expect(arn, found, json.loads(json.dumps(shared).replace("CLUSTER", cluster)) + statements)
        expect_tags(arn, account.iam.list_policy_tags(PolicyArn=arn)["Tags"], cluster)
    for role in ROLES:
        expect(f"the policies of {role}", account.attached(role), [outputs[MAIN]["policy_arn"]])


def check_queue(account: Account, url: str) -> None:
    rules = account.events.list_rules()["Rules"]
    patterns = {rule["Name"]: json.loads(rule["EventPattern"]) for rule in rules}
    expect("the rules", patterns, {f"{MAIN_NAME}-{key}": pattern for key, pattern in PATTERNS.items()})
    for rule in rules:
        expect_tags(rule["Name"], account.events.list_tags_for_resource(ResourceARN=rule["Arn"])["Tags"], MAIN)
    tags = account.queues.list_queue_tags(QueueUrl=url)["Tags"]
    expect_tags("the queue", [{"Key": key, "Value": value} for key, value in tags.items()], MAIN)

    attributes = account.queues.get_queue_attributes(QueueUrl=url, AttributeNames=["All"])["Attributes"]
    expect("the queue's encryption", attributes.get("SqsManagedSseEnabled"), "true")
    wanted = {
        "Effect": "Allow",
        "Principal": {"Service": "events.amazonaws.com"},
        "Action": "sqs:SendMessage",
        "Resource": f"arn:aws:sqs:{REGION}:{ACCOUNT}:{MAIN_NAME}",
        "Condition": {"ArnEquals": {"aws:SourceArn": sorted(rule["Arn"] for rule in rules)}},
    }
    expect("the queue", attributes["QueueArn"], wanted["Resource"])
    expect("the queue's policy", json.loads(attributes["Policy"])["Statement"], [wanted])
    for event in NOTICES + OTHER_NEWS:
        expect(f"messages for {event}", deliveries(account.events, account.queues, url, event), int(event in NOTICES))


def check_values(outputs: Any) -> None:
    wanted = {
        MAIN: {"queueUrl": outputs[MAIN]["queue_url"], "launchHook": "lastcall-launch"},
        KEPT: {"queueUrl": f"https://sqs.{REGION}.amazonaws.com/{ACCOUNT}/kept"},
        "plain": {},
    }
    for cluster, values in wanted.items():
        text = outputs[cluster]["helm_values"]
        expect(f"the values of {cluster}", yaml.safe_load(text), {"clusterName": cluster, **values})
        helm = ["helm", "template", str(CHECKOUT / "daemonset/chart"), "--values=-"]
        subprocess.run(helm, input=text, text=True, stdout=subprocess.DEVNULL, check=True)


def check_removal_and_example(tofu: Tofu) -> None:
    fewer = {**CLUSTERS[MAIN], "groups": NAMED[:3] + NAMED[4:]}
    tofu.configure({**CLUSTERS, MAIN: fewer}, example=True)
    changes = {(each["change"]["resource"]["addr"], each["change"]["action"]) for each in tofu.plan("planned_change")}
    hook = "aws_autoscaling_lifecycle_hook.termination"
    wanted = {
        (f'module.cluster["{MAIN}"].{hook}["{NAMED[3]}"]', "delete"),
        (f'module.cluster["{MAIN}"].aws_iam_policy.agents', "update"),
        *((f'module.example[0].module.lastcall.{hook}["{key}"]', "create") for key in ("on-demand", "spot")),
    }
    found = {change for change in changes if hook in change[0] or not change[0].startswith("module.example")}
    expect("the plan with one group less, and the example", found, wanted)


def check_mistakes(tofu: Tofu) -> None:
    tofu.configure({f"mistake-{n}": settings for n, settings in enumerate(MISTAKES.values())}, malformed=True)
    errors = [each["diagnostic"]["detail"] for each in tofu.plan("diagnostic", status=1)]
    missing = [words for words in [*MISTAKES, *REFUSALS] if not any(words in error for error in errors)]
    expect(f"missing from {errors}", missing, [])


def check_module(tofu: Tofu, account: Account) -> None:
    account.populate()
    before = account.contents()
    tofu.configure(CLUSTERS)
    tofu.run("init")
    expect("the warnings of validate", json.loads(tofu.run("validate", "-json"))["diagnostics"], [])
    tofu.run("apply", "-auto-approve")
    outputs = json.loads((tofu.root / "terraform.tfstate").read_text())["outputs"]["clusters"]["value"]
    check_hooks(account)
    check_policies(account, outputs)
    check_queue(account, outputs[MAIN]["queue_url"])
    check_values(outputs)
    # With any change, the status is 2.
    tofu.run("plan", "-detailed-exitcode")
    check_removal_and_example(tofu)
    check_mistakes(tofu)
    tofu.configure(CLUSTERS)
    tofu.run("destroy", "-auto-approve", "-refresh=false")
    expect("the account after destroy", account.contents(), before)


def main() -> None:
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    # moto gives every hook a made-up role and target, which a second plan would remove.
    LifecycleHook.role_arn = LifecycleHook.notification_target_arn = property(lambda _: None, lambda *_: None)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        with tempfile.TemporaryDirectory() as scratch:
            tofu = Tofu(Path(scratch), Path(sys.argv[1]).resolve(), endpoint)
            with tofu.shared_provider():
                check_module(tofu, Account(endpoint))
    finally:
        server.stop()


if __name__ == "__main__":
    main()
