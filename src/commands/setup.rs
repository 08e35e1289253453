//! `lastcall setup`.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};
use futures::future::try_join_all;
use futures::{StreamExt, stream};
use serde_json::{Value, json};

use super::iam_policy::{self, cluster_name};
use super::print::{self, plain};
use crate::aws::{Aws, retry_throttled};
use crate::config::cli::{Format, SetupArguments};
use crate::inventory::{self, Nodes};
use crate::k8s::{Access, Kubernetes};
use crate::model::coverage::{ClusterGroup, Distribution};
use crate::model::iam::IamPolicy;
use crate::model::names::SHARED;
use crate::model::resources::{ResourceNames, event_patterns};
use crate::model::{Mistake, Policy, counted};
use crate::setup::next_steps::{Cluster, Step};
use crate::setup::{self, Existing, Proposal, Wanted};

const UNCHANGED: &str = "nothing was changed";
const PROBES_AT_ONCE: usize = 4;

struct Run<'a> {
    arguments: &'a SetupArguments,
    aws: Aws,
    names: ResourceNames,
}

pub async fn run(access: &Access, arguments: &SetupArguments) -> Result<bool> {
    let given = arguments.cluster.as_deref().map(cluster_name).transpose()?;
    let (nodes, kubernetes) = match &arguments.region {
        Some(_) => (Nodes::default(), None),
        None => {
            let kubernetes = super::connect_to_agents(access, false).await?;
            (Nodes::read(&kubernetes).await?, Some(kubernetes))
        }
    };
    let aws =
        Aws::connect_in(nodes.region().or(arguments.region.as_ref().map(|region| region.trim().to_lowercase()))).await;
    let region = aws.region().ok_or(Mistake("no Node's label names its region, so set AWS_REGION".into()))?.to_owned();
    let ((partition, account), groups) = tokio::try_join!(aws.account(), nodes.with_groups(&aws)).context(UNCHANGED)?;
    let cluster = choose_name(given, groups.cluster_names())?;
    let run = Run { arguments, aws, names: ResourceNames { cluster, partition, region, account } };
    let existing = run.read_existing().await.context(UNCHANGED)?;
    match kubernetes.filter(|_| !arguments.remove) {
        Some(kubernetes) => {
            let groups = groups.of_cluster(&[run.names.cluster.clone()].into(), &nodes.placement);
            run.install(access, &kubernetes, &nodes, groups, &existing).await
        }
        None => run.remove(groups.names(), &existing).await,
    }
}

/// A name that the Nodes contradict means that the kubeconfig's context is another cluster's.
fn choose_name(given: Option<String>, found: BTreeSet<String>) -> Result<String, Mistake> {
    let listed = Vec::from_iter(found.iter().map(|name| plain(name))).join(" and ");
    match (given, found.first()) {
        (Some(name), _) if found.is_empty() || found.contains(&name) => Ok(name),
        (Some(name), _) => Err(Mistake(format!(
            "--cluster is {name}, but these Nodes belong to {listed}; check the name, and --context"
        ))),
        (None, Some(only)) if found.len() == 1 => cluster_name(only),
        (None, Some(_)) => Err(Mistake(format!("the Nodes belong to {listed}; choose one with --cluster"))),
        (None, None) => Err(Mistake(
            "no Auto Scaling group in this AWS account both holds a Node and is tagged with a cluster's name; check your \
             AWS credentials, or give the name with --cluster"
                .into(),
        )),
    }
}

impl Run<'_> {
    async fn read_existing(&self) -> Result<Existing> {
        let Self { aws, names, .. } = self;
        let rule = async |(kind, _): (&str, Value)| {
            let name = names.rule(kind);
            retry_throttled(|| aws.existing_rule(&name)).await.map(|rule| rule.map(|rule| (name, rule)))
        };
        let (queue, policy) = (names.queue(), names.policy_arn());
        let (queue, policy) = tokio::try_join!(
            retry_throttled(|| aws.existing_queue(&queue)),
            retry_throttled(|| aws.existing_policy(&policy))
        )?;
        // The queue is made before its rules and deleted after them, so without one EventBridge need not be read.
        let rules =
            event_patterns().into_iter().filter(|_| queue.is_some() || self.arguments.queue || self.arguments.remove);
        let rules = try_join_all(rules.map(rule)).await?.into_iter().flatten().collect();
        Ok(Existing { queue, rules, policy })
    }

    async fn install(
        &self,
        access: &Access,
        kubernetes: &Kubernetes,
        nodes: &Nodes,
        groups: Vec<ClusterGroup>,
        existing: &Existing,
    ) -> Result<bool> {
        let Self { arguments, aws, names } = self;
        let own_url = existing.own_queue(names).map(|queue| &queue.url);
        let published = kubernetes.config_map(SHARED).await.context("cannot read the agents' settings")?.entries;
        let mut policy = super::config_from(&published, nodes.pool_with_agents(), &arguments.settings())?.0.policy;
        if let Some(url) = policy.queue_url.as_ref().filter(|_| arguments.queue_url.is_some()) {
            aws.redrive_limit(url).await.with_context(|| format!("--queue-url; {UNCHANGED}"))?;
        }
        policy.queue_url.take_if(|url| arguments.queue || Some(&*url) == own_url);
        let has_own_queue = arguments.queue || own_url.is_some() && policy.queue_url.is_none();

        let (cluster, partition) = (names.cluster.clone(), names.partition.clone());
        let mut iam =
            IamPolicy { cluster, partition, queue: has_own_queue.then(|| names.queue()), ..Default::default() };
        iam_policy::fit(&mut iam, kubernetes, aws, &policy, nodes, &groups).await.context(UNCHANGED)?;
        existing.policy.iter().for_each(|earlier| iam.keep_queue_of(&earlier.document));
        if let Some(problem) = iam.size_problem() {
            bail!(Mistake(format!("{problem}; {UNCHANGED}")));
        }
        let groups = inventory::with_hooks(aws, groups).await.context(UNCHANGED)?;
        let (launch_hooks, iam_document) = (arguments.launch_hooks, iam.document());
        let wanted = Wanted { names, policy: &policy, queue: has_own_queue, launch_hooks, iam_document };
        let proposal = setup::install(&wanted, existing, &groups)?;
        let outcome = self.carry_out(&proposal, &counted(groups.len(), "Auto Scaling group")).await?;
        if outcome != Outcome::Done {
            return Ok(self.conclude(&proposal, outcome, None));
        }

        if has_own_queue {
            let queue = aws.existing_queue(&names.queue()).await?;
            policy.queue_url = Some(queue.context("SQS does not show the new queue yet; run setup again")?.url);
        }
        let is_eks = groups.iter().any(|(group, _)| group.facts.tags.contains_key("eks:cluster-name"));
        let has_chart = nodes.placement.daemon_set.is_some();
        let has_agents = has_chart || nodes.all.iter().any(|node| node.has_run_agent);
        let cluster = Cluster {
            names,
            distribution: nodes
                .all
                .iter()
                .map(|node| node.made_by)
                .chain(is_eks.then_some(Distribution::Eks))
                .max()
                .unwrap_or_default(),
            namespace: if has_chart || access.namespace.is_some() { kubernetes.namespace() } else { "lastcall" },
            has_pod_identity_agent: kubernetes
                .has_daemon_set("kube-system", "eks-pod-identity-agent")
                .await
                .unwrap_or(false),
            has_chart,
            has_agents,
        };
        let is_attached = existing.policy.as_ref().is_some_and(|policy| !policy.holders.is_empty());
        let values = self.helm_values(&policy);
        let mut steps = Vec::from_iter((!is_attached).then(|| cluster.attach_policy()));
        steps.extend([
            cluster.install_chart(&values)?,
            Step { what: "Check the cluster", how: "lastcall check".into() },
        ]);
        Ok(self.conclude(&proposal, outcome, Some((values, steps))))
    }

    fn helm_values(&self, policy: &Policy) -> Value {
        let values = [
            ("clusterName", Some(json!(self.names.cluster))),
            ("queueUrl", policy.queue_url.as_ref().map(|url| json!(url))),
            ("lifecycleHook", self.arguments.lifecycle_hook.as_ref().map(|pattern| json!(pattern.trim()))),
            ("targetGroups", (!policy.target_groups.is_empty()).then(|| json!(policy.target_groups))),
        ];
        values.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }

    /// Every group of the account is searched, since one may have left the cluster with its hook.
    async fn remove(&self, groups: Vec<String>, existing: &Existing) -> Result<bool> {
        let hooks = inventory::hooks_of(&self.aws, groups.clone()).await.context(UNCHANGED)?;
        let proposal = setup::remove(&self.names, existing, &Vec::from_iter(groups.into_iter().zip(hooks)));
        let outcome = self.carry_out(&proposal, "removing what setup made").await?;
        Ok(self.conclude(&proposal, outcome, None))
    }

    async fn carry_out(&self, proposal: &Proposal, subject: &str) -> Result<Outcome> {
        let (Self { arguments, aws, names }, Proposal { changes, notes }) = (self, proposal);
        let ResourceNames { cluster, account, region, .. } = names;
        self.say(&format!("Cluster {cluster}, in account {account} and {region}: {subject}."));
        notes.iter().for_each(|note| self.say(&format!("  {note}")));
        if changes.is_empty() {
            self.say("Nothing to change.");
            return Ok(Outcome::Done);
        }
        self.say(&format!("{} to make:", counted(changes.len(), "change")));
        changes.iter().for_each(|change| self.say(&format!("  {change}")));

        let missing = self.missing_rights(proposal).await.context(UNCHANGED)?;
        if !missing.is_empty() {
            return Ok(Outcome::Denied(missing));
        }
        if arguments.dry_run {
            return Ok(Outcome::DryRun);
        }
        if !arguments.yes && !print::confirm("Make these changes?", "setup")? {
            return Ok(Outcome::Declined);
        }
        let tags = names.tags();
        for (made, change) in changes.iter().enumerate() {
            let stopped =
                || format!("stopped after {}, and can be run again; could not {change}", counted(made, "change"));
            retry_throttled(|| aws.make(change, &tags)).await.with_context(stopped)?;
        }
        self.say(&format!("Made {}.", counted(changes.len(), "change")));
        Ok(Outcome::Done)
    }

    async fn missing_rights(&self, proposal: &Proposal) -> Result<BTreeSet<String>> {
        let (tags, mut missing) = (self.names.tags(), BTreeSet::new());
        let probe = async |change| (change, retry_throttled(|| self.aws.probe(change, &tags)).await);
        let changes = proposal.changes.iter().filter(|_| !self.arguments.skip_rights_check);
        let mut probes = stream::iter(changes).map(probe).buffered(PROBES_AT_ONCE);
        while let Some((change, result)) = probes.next().await {
            match result {
                Err(failure) if failure.is_denied() => {
                    missing.insert(failure.denied_action().map_or_else(|| change.action(), str::to_owned));
                }
                result => result?,
            }
        }
        Ok(missing)
    }

    /// Beside JSON, what is meant for people goes to stderr.
    fn say(&self, text: &str) {
        if self.arguments.output.format == Format::Json {
            print::progress(plain(text))
        } else {
            print::line(plain(text))
        }
    }

    fn conclude(&self, proposal: &Proposal, outcome: Outcome, next: Option<(Value, Vec<Step>)>) -> bool {
        let (values, steps) = next.unwrap_or_default();
        let missing =
            if let Outcome::Denied(missing) = &outcome { Vec::from_iter(missing.clone()) } else { Vec::new() };
        match outcome {
            Outcome::Denied(_) => print::progress(format!(
                "You are not allowed {}, so {UNCHANGED}. If your rights name exact resources, try --skip-rights-check.",
                missing.join(", ")
            )),
            Outcome::DryRun | Outcome::Declined => self.say("Nothing was changed."),
            Outcome::Done => {}
        }
        if self.arguments.output.format == Format::Json {
            print::json(&json!({
                "cluster": self.names.cluster,
                "changes": Vec::from_iter(proposal.changes.iter().map(ToString::to_string)),
                "made": outcome == Outcome::Done,
                "notes": proposal.notes,
                "missing_rights": missing,
                "policy_arn": self.names.policy_arn(),
                "values": values,
                "next_steps": steps,
            }));
        } else {
            steps
                .iter()
                .zip(1..)
                .for_each(|(Step { what, how }, number)| print::line(format!("\n{number}. {what}:\n\n{how}")));
        }
        matches!(outcome, Outcome::Done | Outcome::DryRun)
    }
}

#[derive(PartialEq)]
enum Outcome {
    Done,
    DryRun,
    Declined,
    Denied(BTreeSet<String>),
}
