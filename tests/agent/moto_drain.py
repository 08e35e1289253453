"""Sets up and inspects an account on moto: URL create|interrupt|show."""

import json
import sys

import boto3

url, step = sys.argv[1:]
session = boto3.Session("sandbox", "sandbox", region_name="eu-west-1")
ec2, elb, elbv2, sqs = (session.client(name, endpoint_url=url) for name in ("ec2", "elb", "elbv2", "sqs"))
queue = sqs.create_queue(QueueName="lastcall")["QueueUrl"]


def create():
    vpc = ec2.create_vpc(CidrBlock="10.0.0.0/16")["Vpc"]["VpcId"]
    subnet = ec2.create_subnet(VpcId=vpc, CidrBlock="10.0.0.0/24")["Subnet"]["SubnetId"]
    image = ec2.describe_images()["Images"][0]["ImageId"]
    launched = ec2.run_instances(ImageId=image, MinCount=2, MaxCount=2, SubnetId=subnet)["Instances"]
    ids = sorted(instance["InstanceId"] for instance in launched)
    group = elbv2.create_target_group(Name="web", Protocol="HTTP", Port=80, VpcId=vpc)["TargetGroups"][0]
    arn = group["TargetGroupArn"]
    delay = {"Key": "deregistration_delay.timeout_seconds", "Value": "1"}
    elbv2.modify_target_group_attributes(TargetGroupArn=arn, Attributes=[delay])
    elbv2.register_targets(TargetGroupArn=arn, Targets=[{"Id": name, "Port": 30080} for name in ids])
    listener = {"Protocol": "HTTP", "LoadBalancerPort": 80, "InstancePort": 80}
    elb.create_load_balancer(LoadBalancerName="classic", Listeners=[listener], Subnets=[subnet])
    elb.register_instances_with_load_balancer(
        LoadBalancerName="classic", Instances=[{"InstanceId": name} for name in ids]
    )
    return {"instance": ids[0], "vpc": vpc, "queue": queue}


def interrupt():
    instance = min(found["InstanceId"] for found in ec2.describe_instances()["Reservations"][0]["Instances"])
    warning = {"detail-type": "EC2 Spot Instance Interruption Warning", "detail": {"instance-id": instance}}
    return sqs.send_message(QueueUrl=queue, MessageBody=json.dumps(warning))["MessageId"]


def show():
    arn = elbv2.describe_target_groups()["TargetGroups"][0]["TargetGroupArn"]
    targets = elbv2.describe_target_health(TargetGroupArn=arn)["TargetHealthDescriptions"]
    counts = sqs.get_queue_attributes(QueueUrl=queue, AttributeNames=["All"])["Attributes"]
    return {
        "targets": sum(target["TargetHealth"]["State"] == "healthy" for target in targets),
        "classic": len(elb.describe_load_balancers()["LoadBalancerDescriptions"][0]["Instances"]),
        "messages": int(counts["ApproximateNumberOfMessages"]) + int(counts["ApproximateNumberOfMessagesNotVisible"]),
    }


print(json.dumps({"create": create, "interrupt": interrupt, "show": show}[step]()))
