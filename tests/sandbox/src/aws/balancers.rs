//! Target groups and classic load balancers, under the account's rate limits.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::query::Form;
use super::{ACCOUNT, Account, Fault, REGION, VPC};
use crate::seconds;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BalancerKind {
    Application,
    Network,
    Classic,
}

#[derive(Clone, Debug)]
pub struct Balancer {
    pub name: String,
    pub kind: BalancerKind,
    pub target_type: String,
    pub vpc: String,
    pub port: u16,
    pub delay: Duration,
    /// How long a new target stays `initial`.
    pub warm_up: Duration,
    pub tags: BTreeMap<String, String>,
    /// Every registration there has been.
    pub targets: Vec<Target>,
}

#[derive(Clone, Debug)]
pub struct Target {
    pub id: String,
    pub port: u16,
    pub registered: Instant,
    pub deregistered: Option<Instant>,
    /// It fails its health checks.
    pub failing: bool,
}

impl Balancer {
    pub fn new(name: &str, kind: BalancerKind, delay_seconds: u64) -> Self {
        let (name, delay) = (name.to_owned(), seconds(delay_seconds));
        Self {
            name,
            kind,
            target_type: "instance".into(),
            vpc: VPC.into(),
            port: 80,
            delay,
            warm_up: Duration::ZERO,
            tags: BTreeMap::new(),
            targets: Vec::new(),
        }
    }

    pub fn application(name: &str, delay_seconds: u64) -> Self {
        Self::new(name, BalancerKind::Application, delay_seconds)
    }

    pub fn with(mut self, id: &str, port: u16) -> Self {
        self.register(id, port);
        self
    }

    pub fn arn(&self) -> String {
        format!("arn:aws:elasticloadbalancing:{REGION}:{ACCOUNT}:targetgroup/{}/73e2d6bc24d8a067", self.name)
    }

    pub fn register(&mut self, id: &str, port: u16) {
        if !self.is_registered(id, port) {
            self.targets.push(Target {
                id: id.to_owned(),
                port,
                registered: Instant::now(),
                deregistered: None,
                failing: false,
            });
        }
    }

    /// A target that is not there on that port is no error.
    pub fn deregister(&mut self, id: &str, port: u16) {
        for target in self.targets.iter_mut().filter(|target| target.id == id && target.port == port) {
            target.deregistered.get_or_insert_with(Instant::now);
        }
    }

    pub fn is_registered(&self, id: &str, port: u16) -> bool {
        self.targets.iter().any(|target| target.id == id && target.port == port && target.deregistered.is_none())
    }

    /// Whether it is registered or draining, on any port.
    pub fn holds(&self, id: &str) -> bool {
        self.current().any(|(target, _)| target.id == id)
    }

    /// When the last of its targets with this id was deregistered, if all have been.
    pub fn deregistered(&self, id: &str) -> Option<Instant> {
        self.targets
            .iter()
            .filter(|target| target.id == id)
            .map(|target| target.deregistered)
            .collect::<Option<Vec<_>>>()?
            .into_iter()
            .max()
    }

    pub fn healthy(&self) -> Vec<String> {
        self.current().filter(|(_, state)| *state == "healthy").map(|(target, _)| target.id.clone()).collect()
    }

    /// The targets that the API shows, with their states.
    pub fn current(&self) -> impl Iterator<Item = (&Target, &'static str)> {
        let latest: HashMap<(&str, u16), usize> =
            self.targets.iter().enumerate().map(|(index, target)| ((target.id.as_str(), target.port), index)).collect();
        self.targets.iter().enumerate().filter_map(move |(index, target)| {
            let is_superseded = latest[&(target.id.as_str(), target.port)] != index;
            let state = match target.deregistered {
                Some(at) if is_superseded || at.elapsed() >= self.delay => return None,
                Some(_) => "draining",
                None if target.registered.elapsed() < self.warm_up => "initial",
                None if target.failing => "unhealthy",
                None => "healthy",
            };
            Some((target, state))
        })
    }
}

/// How many tokens each bucket lacks: all actions, reads, and registrations.
#[derive(Default)]
pub struct Limits {
    spent: [f64; 3],
    refilled: Option<Instant>,
}

impl Limits {
    /// Each bucket's size, and its refill a second.
    const BUCKETS: [(f64, f64); 3] = [(40.0, 10.0), (40.0, 10.0), (20.0, 4.0)];

    fn admit(&mut self, action: &str) -> bool {
        let passed = self.refilled.replace(Instant::now()).map_or(0.0, |last| last.elapsed().as_secs_f64());
        self.spent
            .iter_mut()
            .zip(Self::BUCKETS)
            .for_each(|(spent, (_, rate))| *spent = (*spent - passed * rate).max(0.0));
        let buckets = [0, if action.starts_with("Describe") { 1 } else { 2 }];
        let has_room = buckets.iter().all(|bucket| self.spent[*bucket] + 1.0 <= Self::BUCKETS[*bucket].0);
        buckets.iter().filter(|_| has_room).for_each(|bucket| self.spent[*bucket] += 1.0);
        has_room
    }
}

impl Account {
    pub fn add_balancer(&mut self, balancer: Balancer) {
        self.balancers.insert(balancer.name.clone(), balancer);
    }

    /// As if another tool took every target group call that the account has for this long.
    pub fn exhaust_limits(&mut self, time: Duration) {
        let spent = Limits::BUCKETS.map(|(size, rate)| size + rate * time.as_secs_f64());
        self.limits[0] = Limits { spent, refilled: Some(Instant::now()) };
    }

    pub fn balancer(&mut self, name: &str) -> &mut Balancer {
        self.balancers.get_mut(name).unwrap()
    }

    pub(super) fn load_balancing(&mut self, classic: bool, action: &str, form: &Form) -> Result<Value, Fault> {
        if !self.limits[usize::from(classic)].admit(action) {
            return Err(("ThrottlingException", "Rate exceeded".into()));
        }
        let missing = || (if classic { "LoadBalancerNotFound" } else { "TargetGroupNotFound" }, "not found".to_owned());
        let is_of_api = |balancer: &Balancer| (balancer.kind == BalancerKind::Classic) == classic;
        if action == if classic { "DescribeLoadBalancers" } else { "DescribeTargetGroups" } {
            let wanted = form.list("TargetGroupArns", "");
            let all: Vec<&Balancer> = self
                .balancers
                .values()
                .filter(|found| is_of_api(found) && (wanted.is_empty() || wanted.contains(&found.arn().as_str())))
                .collect();
            return if all.len() < wanted.len() { Err(missing()) } else { page(&all, classic, form) };
        }
        if action == "DescribeTags" {
            let named = form.list(if classic { "LoadBalancerNames" } else { "ResourceArns" }, "");
            let describe = |name: &str| {
                let balancer = self.balancers.get(name.split('/').nth(1).unwrap_or(name)).ok_or_else(missing)?;
                Ok(
                    json!({"Tags": Vec::from_iter(balancer.tags.iter().map(|(key, value)| json!({"Key": key, "Value": value})))}),
                )
            };
            return Ok(json!({"TagDescriptions": named.into_iter().map(describe).collect::<Result<Vec<_>, Fault>>()?}));
        }
        let name = if classic {
            form.require("LoadBalancerName")?
        } else {
            form.require("TargetGroupArn")?.split('/').nth(1).unwrap_or_default()
        };
        let balancer = self.balancers.get_mut(name).filter(|found| is_of_api(found)).ok_or_else(missing)?;
        let ids = if classic { form.list("Instances", ".InstanceId") } else { form.list("Targets", ".Id") };
        let port = |index: usize| {
            form.get(&format!("Targets.member.{}.Port", index + 1)).map_or(balancer.port, |port| port.parse().unwrap())
        };
        let targets: Vec<(&str, u16)> = ids.into_iter().enumerate().map(|(index, id)| (id, port(index))).collect();
        if targets.iter().any(|(id, _)| id.starts_with("i-") && !self.instances.contains_key(*id)) {
            return Err((if classic { "InvalidInstance" } else { "InvalidTarget" }, "no such instance".into()));
        }
        Ok(match action {
            "DescribeTargetHealth" => {
                json!({"TargetHealthDescriptions": balancer.current().map(describe_target).collect::<Vec<_>>()})
            }
            "DescribeInstanceHealth" => {
                json!({"InstanceStates": balancer.current().map(describe_instance).collect::<Vec<_>>()})
            }
            "DescribeTargetGroupAttributes" => json!({"Attributes": [
                {"Key": "stickiness.enabled", "Value": "false"},
                {"Key": "deregistration_delay.timeout_seconds", "Value": balancer.delay.as_secs()},
            ]}),
            "DescribeLoadBalancerAttributes" => {
                json!({"LoadBalancerAttributes": {"ConnectionDraining": {"Enabled": !balancer.delay.is_zero(), "Timeout": balancer.delay.as_secs().max(1)}}})
            }
            "DeregisterTargets" | "DeregisterInstancesFromLoadBalancer" => {
                targets.iter().for_each(|(id, port)| balancer.deregister(id, *port));
                json!({})
            }
            "RegisterTargets" | "RegisterInstancesWithLoadBalancer" => {
                targets.iter().for_each(|(id, port)| balancer.register(id, *port));
                json!({})
            }
            _ => return Err(("InvalidAction", format!("{action} is not simulated"))),
        })
    }
}

fn page(all: &[&Balancer], classic: bool, form: &Form) -> Result<Value, Fault> {
    let number = |name: &str, default: usize| form.get(name).map_or(default, |text| text.parse().unwrap());
    let (from, size) = (number("Marker", 0), number("PageSize", 400));
    if !(1..=400).contains(&size) {
        return Err(("ValidationError", "PageSize must be from 1 to 400".into()));
    }
    let describe = |balancer: &&Balancer| match balancer.kind {
        BalancerKind::Classic => json!({"LoadBalancerName": balancer.name, "VPCId": balancer.vpc}),
        _ if balancer.target_type == "lambda" => {
            json!({"TargetGroupArn": balancer.arn(), "TargetGroupName": balancer.name, "TargetType": "lambda"})
        }
        kind => json!({
            "TargetGroupArn": balancer.arn(),
            "TargetGroupName": balancer.name,
            "TargetType": balancer.target_type,
            "VpcId": balancer.vpc,
            "Port": balancer.port,
            "Protocol": if kind == BalancerKind::Network { "TCP" } else { "HTTP" },
        }),
    };
    let (list, next) = (if classic { "LoadBalancerDescriptions" } else { "TargetGroups" }, from + size);
    Ok(
        json!({list: all.iter().skip(from).take(size).map(describe).collect::<Vec<_>>(), "NextMarker": (next < all.len()).then_some(next)}),
    )
}

fn describe_target((target, state): (&Target, &str)) -> Value {
    let reason = match state {
        "draining" => Some("Target.DeregistrationInProgress"),
        "initial" => Some("Elb.InitialHealthChecking"),
        "unhealthy" => Some("Target.FailedHealthChecks"),
        _ => None,
    };
    json!({"Target": {"Id": target.id, "Port": target.port}, "TargetHealth": {"State": state, "Reason": reason}})
}

fn describe_instance((target, state): (&Target, &str)) -> Value {
    let (state, description) = match state {
        "healthy" => ("InService", "N/A"),
        "draining" => ("InService", "Instance deregistration currently in progress."),
        "initial" => ("OutOfService", "Instance registration is still in progress."),
        _ => (
            "OutOfService",
            "Instance has failed at least the UnhealthyThreshold number of health checks consecutively.",
        ),
    };
    json!({"InstanceId": target.id, "State": state, "Description": description})
}
