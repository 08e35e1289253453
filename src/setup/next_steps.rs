//! What is left for the user once AWS is set up.

use serde::Serialize;
use serde_json::Value;

use crate::model::coverage::Distribution;
use crate::model::resources::ResourceNames;

/// A release's build names the chart that was published with it.
const PUBLISHED_CHART: Option<&str> = option_env!("LASTCALL_CHART");

#[derive(Serialize)]
pub struct Step {
    pub what: &'static str,
    pub how: String,
}

pub struct Cluster<'a> {
    pub names: &'a ResourceNames,
    pub distribution: Distribution,
    pub namespace: &'a str,
    pub has_pod_identity_agent: bool,
    pub has_chart: bool,
    /// From the chart, or else under systemd.
    pub has_agents: bool,
}

impl Cluster<'_> {
    pub fn attach_policy(&self) -> Step {
        let (ResourceNames { cluster, region, .. }, arn, namespace) =
            (self.names, self.names.policy_arn(), self.namespace);
        match self.distribution {
            Distribution::Eks | Distribution::Other if self.has_agents => Step {
                what: "Attach the policy to the role that the agents use",
                how: format!("aws iam attach-role-policy --role-name \"$AGENT_ROLE\" --policy-arn {arn}"),
            },
            Distribution::Eks => {
                let add_on = format!(
                    "eksctl create addon --cluster {cluster} --region {region} --name eks-pod-identity-agent\n"
                );
                Step {
                    what: "Give the agents the policy, through EKS Pod Identity",
                    how: format!(
                        "{}eksctl create podidentityassociation --cluster {cluster} --region {region} \\\n  --namespace {namespace} \
                         --service-account-name lastcall --permission-policy-arns {arn}",
                        if self.has_pod_identity_agent { "" } else { &add_on }
                    ),
                }
            }
            Distribution::Kops => Step {
                what: "Give the policy to the roles of the nodes and of the control plane: add this with kops edit cluster, \
                       and run kops update cluster --yes",
                how: format!(
                    "spec:\n  externalPolicies:\n    node: [\"{arn}\"]\n    master: [\"{arn}\"]\n  nodeTerminationHandler:\n    enabled: false"
                ),
            },
            Distribution::Other => Step {
                what: "Attach the policy to each role that the nodes' instance profiles have",
                how: format!("aws iam attach-role-policy --role-name \"$NODE_ROLE\" --policy-arn {arn}"),
            },
        }
    }

    pub fn install_chart(&self, values: &Value) -> Result<Step, serde_saphyr::ser::Error> {
        if self.has_agents && !self.has_chart {
            let what = "If these values are new, set their variables in each systemd host's lastcall.env";
            return Ok(Step { what, how: serde_saphyr::to_string(values)?.trim_end().to_owned() });
        }
        let chart = match PUBLISHED_CHART.filter(|chart| !chart.is_empty()) {
            Some(chart) => format!("{chart} --version {}", env!("CARGO_PKG_VERSION")),
            None if self.has_chart => "daemonset/chart".to_owned(),
            None => "daemonset/chart --set image.repository=\"$IMAGE\"".to_owned(),
        };
        let (what, verb, flag) = match self.has_chart {
            true => (
                "If these values are new, give them to the chart, or set their variables in your manifest",
                "upgrade",
                "--reset-then-reuse-values",
            ),
            false => ("Install the chart. Until then, each scale-in waits 5 minutes", "install", "--create-namespace"),
        };
        let (namespace, values) = (self.namespace, serde_saphyr::to_string(values)?);
        Ok(Step {
            what,
            how: format!("helm {verb} lastcall {chart} --namespace {namespace} {flag} --values - <<'EOF'\n{values}EOF"),
        })
    }
}
