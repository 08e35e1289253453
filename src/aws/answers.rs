//! The SDK does not read the answer to a call that returns nothing, such as `CompleteLifecycleAction`. So a proxy's own
//! page with the status 200 would pass for success, and the call would never be made again.

use std::error::Error;

use aws_sdk_autoscaling::config::interceptors::AfterDeserializationInterceptorContextRef as Context;
use aws_sdk_autoscaling::config::{ConfigBag, Intercept, RuntimeComponents};
use aws_smithy_xml::decode::Document;

/// For the Query APIs, whose every answer is an element named after its action, such as `RegisterTargetsResponse`.
#[derive(Debug)]
pub struct OnlyQueryAnswers;

impl Intercept for OnlyQueryAnswers {
    fn name(&self) -> &'static str {
        "OnlyQueryAnswers"
    }

    fn read_after_deserialization(
        &self,
        context: &Context<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), Box<dyn Error + Send + Sync>> {
        let is_refusal = context.output_or_error().is_err();
        match is_refusal || context.response().body().bytes().is_some_and(is_query_answer) {
            true => Ok(()),
            false => Err("something else answered, such as a proxy".into()),
        }
    }
}

fn is_query_answer(body: &[u8]) -> bool {
    Document::try_from(body)
        .is_ok_and(|mut xml| xml.root_element().is_ok_and(|root| root.start_el().local().ends_with("Response")))
}
