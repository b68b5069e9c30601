"""An external estimator: a container needs so much for each tenant that its autoscaler's config names.

    python estimator_plugin.py 127.0.0.1:9820
    cgpulse controller --rightsizing-mode active --rightsizing-plugins PerTenant=127.0.0.1:9820

In another language, generate the service from collector/client/estimator.proto.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

from collector.client import estimator_pb2 as pb


def get_resource_estimation(request, context):
    tenants = request.config.get("tenants", "")
    if not tenants.isdecimal():
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, "Set config.tenants to a whole number.")
    return pb.GetResourceEstimationResponse(
        resources={"cpu": f"{50 * int(tenants)}m", "memory": f"{64 * int(tenants)}Mi"}
    )


def delete_estimation(request, context):
    print("Forgot", json.loads(request.autoscaler_json)["metadata"]["name"], flush=True)
    return pb.DeleteEstimationResponse()


def method(handle, request_type):
    return grpc.unary_unary_rpc_method_handler(handle, request_type.FromString, lambda reply: reply.SerializeToString())


if __name__ == "__main__":
    methods = {
        "GetResourceEstimation": method(get_resource_estimation, pb.GetResourceEstimationRequest),
        "DeleteEstimation": method(delete_estimation, pb.DeleteEstimationRequest),
    }
    service = grpc.method_handlers_generic_handler("cgpulse.estimator.v1.Estimator", methods)
    server = grpc.server(ThreadPoolExecutor(), [service])
    port = server.add_insecure_port(sys.argv[1])
    server.start()
    print("Listening on port", port, flush=True)
    server.wait_for_termination()
