#include "bindings.h"

namespace fm {
namespace {

template <class T>
DenseArray<double> posterior(const DenseArray<T>& points, const DenseArray<T>& queries,
                             int threads) {
  if (points.ndim() != 2 || queries.ndim() != 2 || points.shape(1) < 1 ||
      points.shape(1) > kMostPosteriorDims || queries.shape(1) != 2 * points.shape(1) + 1 ||
      threads < 1) {
    throw py::value_error("points must be [N, d] and queries [B, 2 d + 1], for d from 1 to 8");
  }
  DenseArray<double> results({queries.shape(0), points.shape(1) + 1});
  const PosteriorProblem problem{
      points.data(),    queries.data(),       results.mutable_data(),    points.shape(0),
      queries.shape(0), int(points.shape(1)), std::is_same_v<T, double>, threads};
  {
    py::gil_scoped_release release;
    instruction_set().run_posterior(problem);
  }
  return results;
}

}  // namespace

void bind_posterior(py::module_& module) {
  module.def("posterior", posterior<float>);
  module.def("posterior", posterior<double>);
}

}  // namespace fm
