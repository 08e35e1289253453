//! Instances, Auto Scaling groups and lifecycle hooks.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::query::Form;
use super::{ACCOUNT, Account, BalancerKind, Envelope, Fault, REGION, event, queue, timestamp};
use crate::seconds;

#[derive(Clone, Default)]
pub struct Group {
    pub hooks: Vec<Hook>,
    pub launch_hooks: Vec<Hook>,
    /// The names of its own balancers.
    pub attached: Vec<String>,
    /// They were attached with `AttachTrafficSources`, so the older calls do not list them.
    pub uses_traffic_sources: bool,
    /// The ARNs of its VPC Lattice target groups.
    pub lattice_groups: Vec<String>,
    /// `TerminateHookAbandon` is `retain`.
    pub retains: bool,
    pub tags: BTreeMap<String, String>,
}

#[derive(Clone)]
pub struct Hook {
    pub name: String,
    pub heartbeat: Duration,
    /// How its message reaches the queue, if it does.
    pub delivery: Option<Envelope>,
}

impl Hook {
    pub fn new(name: &str, heartbeat_seconds: u64) -> Self {
        assert!((30..=7200).contains(&heartbeat_seconds));
        Self { name: name.to_owned(), heartbeat: seconds(heartbeat_seconds), delivery: None }
    }

    pub fn through(self, envelope: Envelope) -> Self {
        Self { delivery: Some(envelope), ..self }
    }

    fn global_timeout(&self) -> Duration {
        (self.heartbeat * 100).min(seconds(48 * 3600))
    }
}

#[derive(Default)]
pub struct Instance {
    pub hostname: String,
    pub address: String,
    pub group: Option<String>,
    pub state: String,
    /// What the API says in place of `state`, while it lags.
    pub shown_state: Option<String>,
    /// By EC2's account.
    pub is_stopping: bool,
    pub pending_time: String,
    /// What IMDS answers under `meta-data/`.
    pub metadata: BTreeMap<String, String>,
    /// IMDS fails to answer for notices.
    pub imds_silent: bool,
    /// IMDS never answers, as behind a hop limit.
    pub imds_unreachable: bool,
    pub imds_tokens: Vec<String>,
    pub imds_calls: usize,
    pub hook_began: Option<Instant>,
    /// When each hook that holds it times out.
    pub held_by: BTreeMap<String, Instant>,
    pub completed: BTreeMap<String, Instant>,
    pub timed_out: Vec<String>,
}

const TARGET_STATE: &str = "autoscaling/target-lifecycle-state";

impl Account {
    pub fn add_group(&mut self, name: &str, hooks: Vec<Hook>) {
        self.groups.entry(name.to_owned()).or_default().hooks = hooks;
    }

    pub fn add_instance(&mut self, id: &str, hostname: &str, group: Option<&str>) {
        let index = self.instances.len();
        let instance = Instance {
            hostname: hostname.to_owned(),
            address: format!("10.0.{}.{}", index / 250, index % 250 + 4),
            group: group.map(str::to_owned),
            state: "InService".into(),
            pending_time: timestamp(-86400),
            metadata: [(TARGET_STATE.into(), "InService".into())].into(),
            ..Instance::default()
        };
        self.instances.insert(id.to_owned(), instance);
    }

    pub fn instance(&mut self, id: &str) -> &mut Instance {
        self.instances.get_mut(id).unwrap()
    }

    /// The group deregisters it from its own balancers, waits for them, and then runs its hooks.
    pub fn scale_in(&mut self, id: &str) {
        self.begin_leaving(id, "Terminating", "Terminated");
    }

    pub fn move_to_warm_pool(&mut self, id: &str) {
        self.begin_leaving(id, "Warmed:Pending", "Warmed:Running");
    }

    pub fn terminate_warm(&mut self, id: &str) {
        self.begin_leaving(id, "Warmed:Terminating", "Warmed:Terminated");
    }

    /// As an instance refresh does. AWS documents no value in IMDS for it.
    pub fn replace_root_volume(&mut self, id: &str) {
        self.begin_leaving(id, "ReplacingRootVolume", "InService");
    }

    /// As after its launch, or on its way from the warm pool or from standby: the group's launch hooks come next.
    pub fn enter_service(&mut self, id: &str) {
        self.return_to_service(id, false);
        self.instance(id).state = "Pending".into();
        self.advance_lifecycles();
    }

    fn begin_leaving(&mut self, id: &str, state: &str, target: &str) {
        let instance = self.instances.get_mut(id).unwrap();
        instance.state = state.into();
        instance.completed.clear();
        instance.metadata.insert(TARGET_STATE.into(), target.into());
        for name in &self.groups[instance.group.as_ref().unwrap()].attached {
            let balancer = self.balancers.get_mut(name).unwrap();
            balancer.deregister(id, balancer.port);
        }
        self.advance_lifecycles();
    }

    /// Back from the warm pool or from a stop. `restarted` gives it a new start time.
    pub fn return_to_service(&mut self, id: &str, restarted: bool) {
        let instance = self.instance(id);
        instance.state = "InService".into();
        instance.metadata.insert(TARGET_STATE.into(), "InService".into());
        instance.metadata.remove("spot/instance-action");
        instance.completed.clear();
        if restarted {
            instance.pending_time = timestamp(0);
        }
    }

    /// A spot notice in IMDS. Returns its deadline, which AWS gives to the second.
    pub fn interrupt(&mut self, id: &str, in_seconds: i64) -> Instant {
        let now = jiff::Timestamp::now();
        let deadline = jiff::Timestamp::from_second(now.as_second() + in_seconds).unwrap();
        self.instance(id)
            .metadata
            .insert("spot/instance-action".into(), json!({"action": "terminate", "time": deadline}).to_string());
        Instant::now() + deadline.duration_since(now).try_into().unwrap_or(Duration::ZERO)
    }

    /// The message of a hook, before any envelope.
    pub fn hook_message(&self, id: &str, hook: &str) -> Value {
        let instance = &self.instances[id];
        let destination = match instance.state.trim_end_matches(":Wait") {
            "Warmed:Pending" => "WarmPool",
            "ReplacingRootVolume" => "AutoScalingGroup",
            _ => "EC2",
        };
        json!({
            "Service": "AWS Auto Scaling",
            "Time": timestamp(0),
            "AccountId": ACCOUNT,
            "AutoScalingGroupName": instance.group,
            "LifecycleHookName": hook,
            "LifecycleTransition": "autoscaling:EC2_INSTANCE_TERMINATING",
            "LifecycleActionToken": "1b1b1b1b-2222-4333-8444-555555555555",
            "EC2InstanceId": id,
            "Origin": "AutoScalingGroup",
            "Destination": destination,
            "Action": (destination == "AutoScalingGroup").then_some("ReplaceRootVolume"),
        })
    }

    pub(super) fn advance_lifecycles(&mut self) {
        let (now, mut announced) = (Instant::now(), Vec::new());
        for (id, instance) in &mut self.instances {
            let Some(group) = instance.group.as_ref().map(|name| &self.groups[name]) else { continue };
            let is_draining = || group.attached.iter().any(|name| self.balancers[name].holds(id));
            if matches!(
                instance.state.as_str(),
                "Terminating" | "Warmed:Pending" | "Warmed:Terminating" | "ReplacingRootVolume"
            ) && !is_draining()
            {
                instance.state.push_str(":Wait");
                instance.hook_began = Some(now);
                instance.held_by = group.hooks.iter().map(|hook| (hook.name.clone(), now + hook.heartbeat)).collect();
                announced.extend(
                    group.hooks.iter().filter_map(|hook| Some((id.clone(), hook.name.clone(), hook.delivery?))),
                );
            }
            if instance.state == "Pending" {
                (instance.state, instance.hook_began) = ("Pending:Wait".into(), Some(now));
                instance.held_by =
                    group.launch_hooks.iter().map(|hook| (hook.name.clone(), now + hook.heartbeat)).collect();
            }
            instance.timed_out.extend(instance.held_by.extract_if(.., |_, ends| *ends <= now).map(|(name, _)| name));
            if instance.state.ends_with(":Wait") && instance.held_by.is_empty() {
                instance.state = match instance.state.as_str() {
                    "Pending:Wait" => "InService".into(),
                    state => state.replace("Pending:Wait", "Running").replace(":Wait", ":Proceed"),
                };
            }
        }
        for (id, hook, envelope) in announced {
            let mut message = self.hook_message(&id, &hook);
            if matches!(envelope, Envelope::EventBridge | Envelope::EventBridgeThenSns) {
                message = event("EC2 Instance-terminate Lifecycle Action", message);
            }
            self.queue.send(envelope.wrap(&message));
        }
    }

    pub(super) fn autoscaling(&mut self, action: &str, form: &Form) -> Result<Value, Fault> {
        if action == "DescribeAutoScalingInstances" {
            let known = form
                .list("InstanceIds", "")
                .into_iter()
                .filter_map(|id| Some((id, self.instances.get(id).filter(|found| found.group.is_some())?)));
            let details = known.map(|(id, found)| json!({"InstanceId": id, "AutoScalingGroupName": found.group, "LifecycleState": found.shown_state.as_ref().unwrap_or(&found.state)}));
            return Ok(json!({"AutoScalingInstances": details.collect::<Vec<_>>()}));
        }
        if action == "DescribeAutoScalingGroups" {
            let named = form.list("AutoScalingGroupNames", "");
            let number = |field: &str, default: usize| form.get(field).map_or(default, |text| text.parse().unwrap());
            let (first, size) = (number("NextToken", 0), number("MaxRecords", 50));
            let known =
                Vec::from_iter(self.groups.keys().filter(|name| named.is_empty() || named.contains(&name.as_str())));
            let page = Vec::from_iter(known.iter().skip(first).take(size).map(|name| self.describe_group(name)));
            let next = (first + size < known.len()).then(|| (first + size).to_string());
            return Ok(json!({"AutoScalingGroups": page, "NextToken": next}));
        }
        let name = form.require("AutoScalingGroupName")?;
        let group =
            self.groups.get(name).ok_or_else(|| ("ValidationError", format!("Group {name} not found")))?.clone();
        let attached = |classic: bool| {
            group
                .attached
                .iter()
                .map(|name| &self.balancers[name])
                .filter(move |found| (found.kind == BalancerKind::Classic) == classic)
        };
        let listed = |classic: bool| attached(classic).filter(|_| !group.uses_traffic_sources);
        Ok(match action {
            "DescribeTrafficSources" => {
                let sources = attached(false)
                    .map(|found| (found.arn(), "elbv2"))
                    .chain(attached(true).map(|found| (found.name.clone(), "elb")));
                let sources = sources.chain(group.lattice_groups.iter().map(|arn| (arn.clone(), "vpc-lattice")));
                json!({"TrafficSources": Vec::from_iter(sources.map(|(id, kind)| json!({"Identifier": id, "Type": kind, "State": "InService"})))})
            }
            "DescribeLifecycleHooks" => {
                let launching = group.launch_hooks.iter().map(|hook| describe_hook(hook, "LAUNCHING"));
                let hooks = group.hooks.iter().map(|hook| describe_hook(hook, "TERMINATING")).chain(launching);
                json!({"LifecycleHooks": Vec::from_iter(hooks)})
            }
            "DescribeLoadBalancerTargetGroups" => {
                json!({"LoadBalancerTargetGroups": listed(false).map(|found| json!({"LoadBalancerTargetGroupARN": found.arn(), "State": "InService"})).collect::<Vec<_>>()})
            }
            "DescribeLoadBalancers" => {
                json!({"LoadBalancers": listed(true).map(|found| json!({"LoadBalancerName": found.name, "State": "InService"})).collect::<Vec<_>>()})
            }
            "RecordLifecycleActionHeartbeat" | "CompleteLifecycleAction" => {
                let (id, hook) = (form.require("InstanceId")?, form.require("LifecycleHookName")?);
                let instance = self
                    .instances
                    .get_mut(id)
                    .filter(|found| found.group.as_deref() == Some(name) && found.held_by.contains_key(hook));
                let instance = instance.ok_or_else(|| {
                    ("ValidationError", format!("No active Lifecycle Action found with instance ID {id}"))
                })?;
                if action == "CompleteLifecycleAction" {
                    if form.require("LifecycleActionResult")? == "ABANDON" {
                        instance.held_by.clear();
                        instance.state =
                            instance.state.replace(":Wait", if group.retains { ":Retained" } else { ":Proceed" });
                    }
                    instance.held_by.remove(hook);
                    instance.completed.insert(hook.to_owned(), Instant::now());
                } else {
                    let settings =
                        group.hooks.iter().chain(&group.launch_hooks).find(|found| found.name == hook).unwrap();
                    let ends = (Instant::now() + settings.heartbeat)
                        .min(instance.hook_began.unwrap() + settings.global_timeout());
                    instance.held_by.insert(hook.to_owned(), ends);
                }
                json!({})
            }
            _ => return Err(("InvalidAction", format!("{action} is not simulated"))),
        })
    }

    /// EC2's `DescribeInstances`, whose lists are of `item`s.
    pub(super) fn describe_instance(&self, form: &Form) -> Result<Value, Fault> {
        let id = form.require("InstanceId.1")?;
        let found =
            self.instances.get(id).ok_or_else(|| ("InvalidInstanceID.NotFound", format!("{id} does not exist")))?;
        let (code, name) = if found.is_stopping { (64, "stopping") } else { (16, "running") };
        let instance = json!({"instanceId": id, "instanceState": {"code": code, "name": name}});
        Ok(json!({"reservationSet": {"item": {"instancesSet": {"item": instance}}}}))
    }

    fn describe_group(&self, name: &str) -> Value {
        let instances = self.instances.iter().filter(|(_, instance)| instance.group.as_deref() == Some(name));
        json!({
            "AutoScalingGroupName": name,
            "InstanceLifecyclePolicy": {"RetentionTriggers": {"TerminateHookAbandon": if self.groups[name].retains { "retain" } else { "terminate" }}},
            "Instances": instances.map(|(id, instance)| json!({"InstanceId": id, "LifecycleState": instance.state})).collect::<Vec<_>>(),
            "Tags": self.groups[name].tags.iter().map(|(key, value)| json!({"Key": key, "Value": value})).collect::<Vec<_>>(),
        })
    }
}

fn describe_hook(hook: &Hook, transition: &str) -> Value {
    let target = match hook.delivery {
        Some(Envelope::Bare) => Some("sqs"),
        Some(Envelope::Sns) => Some("sns"),
        _ => None,
    };
    json!({
        "LifecycleHookName": hook.name,
        "LifecycleTransition": format!("autoscaling:EC2_INSTANCE_{transition}"),
        "HeartbeatTimeout": hook.heartbeat.as_secs(),
        "GlobalTimeout": hook.global_timeout().as_secs(),
        "DefaultResult": "CONTINUE",
        "NotificationTargetARN": target.map(|service| format!("arn:aws:{service}:{REGION}:{ACCOUNT}:{}", queue::NAME)),
    })
}
