AWSTemplateFormatVersion: "2010-09-09"
Description: lastcall's termination hook for one Auto Scaling group and, optionally, the cluster's queue of notices

Parameters:
  AutoScalingGroupName:
    Type: String
    MinLength: 1
    Description: The group that gets the hook. Deploy one stack for each group.
  QueueName:
    Type: String
    Default: ""
    AllowedPattern: "(lastcall[A-Za-z0-9_-]{0,72})?"
    ConstraintDescription: must be empty or start with lastcall
    Description: A queue to create, in one stack of each cluster. Leave it empty for none.

Conditions:
  HasQueue: !Not [!Equals [!Ref QueueName, ""]]

Resources:
  # It needs no notification target: IMDS and EventBridge both tell of a termination.
  Hook:
    Type: AWS::AutoScaling::LifecycleHook
    Properties:
      AutoScalingGroupName: !Ref AutoScalingGroupName
      LifecycleHookName: lastcall
      LifecycleTransition: autoscaling:EC2_INSTANCE_TERMINATING
      HeartbeatTimeout: 300
      DefaultResult: CONTINUE

  Queue:
    Type: AWS::SQS::Queue
    Condition: HasQueue
    Properties:
      QueueName: !Ref QueueName
      SqsManagedSseEnabled: true

  # Whoever can send to the queue can drain any node, so only these rules may.
  QueuePolicy:
    Type: AWS::SQS::QueuePolicy
    Condition: HasQueue
    Properties:
      Queues: [!Ref Queue]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal:
              Service: events.amazonaws.com
            Action: sqs:SendMessage
            Resource: !GetAtt Queue.Arn
            Condition:
              ArnEquals:
                aws:SourceArn:
                  - !GetAtt TerminationRule.Arn
                  - !GetAtt InterruptionRule.Arn
                  - !GetAtt StateRule.Arn
                  - !GetAtt MaintenanceRule.Arn

  # The patterns are those of event-rules.json.
  # Not limited to this stack's group, since one queue serves all of a cluster's groups.
  TerminationRule:
    Type: AWS::Events::Rule
    Condition: HasQueue
    Properties:
      EventPattern:
        source: [aws.autoscaling]
        detail-type: [EC2 Instance-terminate Lifecycle Action]
      Targets:
        - Id: lastcall
          Arn: !GetAtt Queue.Arn

  InterruptionRule:
    Type: AWS::Events::Rule
    Condition: HasQueue
    Properties:
      EventPattern:
        source: [aws.ec2]
        detail-type:
          - EC2 Spot Instance Interruption Warning
          - EC2 Capacity Reservation Instance Interruption Warning
          - EC2 Instance Rebalance Recommendation
      Targets:
        - Id: lastcall
          Arn: !GetAtt Queue.Arn

  StateRule:
    Type: AWS::Events::Rule
    Condition: HasQueue
    Properties:
      EventPattern:
        source: [aws.ec2]
        detail-type: [EC2 Instance State-change Notification]
        detail:
          state: [stopping, shutting-down]
      Targets:
        - Id: lastcall
          Arn: !GetAtt Queue.Arn

  MaintenanceRule:
    Type: AWS::Events::Rule
    Condition: HasQueue
    Properties:
      EventPattern:
        source: [aws.health]
        detail-type: [AWS Health Event]
        detail:
          service: [EC2]
          eventTypeCategory: [scheduledChange]
      Targets:
        - Id: lastcall
          Arn: !GetAtt Queue.Arn

Outputs:
  QueueUrl:
    Condition: HasQueue
    Description: The chart's queueUrl
    Value: !Ref Queue
