//! AWS's Query protocol: a form in, XML out.

use std::collections::BTreeMap;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::Value;

use super::{Account, Fault, iam};

pub struct Form(BTreeMap<String, String>);

impl Form {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn require(&self, name: &str) -> Result<&str, Fault> {
        self.get(name).ok_or_else(|| ("ValidationError", format!("{name} is required")))
    }

    /// The values of `<list>.member.<n><field>`.
    pub fn list(&self, list: &str, field: &str) -> Vec<&str> {
        (1..).map_while(|index| self.get(&format!("{list}.member.{index}{field}"))).collect()
    }
}

pub fn serve(account: &mut Account, body: &str) -> Response {
    let form = Form(form_urlencoded::parse(body.as_bytes()).into_owned().collect());
    let (action, version) = (form.get("Action").unwrap_or_default(), form.get("Version").unwrap_or_default());
    let about = form
        .0
        .iter()
        .filter(|(name, _)| !["Action", "Version"].contains(&name.as_str()))
        .map(|(_, value)| value.as_str());
    let about = about.collect::<Vec<_>>().join(" ");
    let service = match version {
        "2011-01-01" => "autoscaling",
        "2016-11-15" => "ec2",
        _ => "elasticloadbalancing",
    };
    let (name, resource) = (format!("{service}:{action}"), account.resource_of(action, &form));
    let is_allowed = account.policy.as_ref().is_none_or(|policy| iam::allows(policy, &name, &resource));
    let result = account.call(name, about, |account| match service {
        _ if !is_allowed => Err(("AccessDenied", "no identity-based policy allows the action".into())),
        "autoscaling" => account.autoscaling(action, &form),
        "ec2" => account.describe_instance(&form),
        _ => account.load_balancing(version == "2012-06-01", action, &form),
    });
    match result {
        Ok(value) if service == "ec2" => {
            format!("<{action}Response>{}</{action}Response>", xml(&value)).into_response()
        }
        Err((code, message)) if service == "ec2" => {
            let (status, code) = if code == "AccessDenied" {
                (StatusCode::FORBIDDEN, "UnauthorizedOperation")
            } else {
                (StatusCode::BAD_REQUEST, code)
            };
            (status, xml(&serde_json::json!({"Response": {"Errors": {"Error": {"Code": code, "Message": message}}}})))
                .into_response()
        }
        Ok(value) => format!("<{action}Response><{action}Result>{}</{action}Result></{action}Response>", xml(&value))
            .into_response(),
        Err(fault) => refuse(fault),
    }
}

pub fn refuse((code, message): Fault) -> Response {
    let status = if matches!(code, "AccessDenied" | "InvalidClientTokenId") {
        StatusCode::FORBIDDEN
    } else {
        StatusCode::BAD_REQUEST
    };
    let error = xml(&serde_json::json!({"Error": {"Type": "Sender", "Code": code, "Message": message}}));
    (status, format!("<ErrorResponse>{error}</ErrorResponse>")).into_response()
}

fn xml(value: &Value) -> String {
    match value {
        Value::Object(fields) => fields
            .iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(name, value)| format!("<{name}>{}</{name}>", xml(value)))
            .collect(),
        Value::Array(members) => members.iter().map(|member| format!("<member>{}</member>", xml(member))).collect(),
        Value::String(text) => text.replace('&', "&amp;").replace('<', "&lt;"),
        other => other.to_string(),
    }
}
