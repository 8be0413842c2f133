"""Accuracy and k-NN curves of each --tune mode, at 56 px. A mode may carry a share: lp-fft:0.5."""

from dataclasses import replace

from public_sets import chosen_sets, parser, print_row, run, spread, summary


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--model", default="facebook/dinov2-small")
    arguments.add_argument("--modes", nargs="+", default=["lp", "fft", "lp-fft", "lora", "lp-lora"])
    arguments.add_argument("--epsilons", type=float, nargs="+", default=[1, 8])
    arguments.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    arguments.add_argument("--images", type=int, default=2000)
    arguments.add_argument("--test-images", type=int, default=1000)
    arguments.add_argument("--epochs", type=float, default=3)
    arguments.add_argument("--held-out", action="store_true", help="score on other training images, for tuning")
    chosen = arguments.parse_args()
    print_row("data", "ε", "mode", "probe's share", "accuracy", "k-NN through the first run", header=True)
    for name, whole in chosen_sets(chosen):
        scored = (
            (whole.train, chosen.test_images, chosen.images) if chosen.held_out else (whole.test, chosen.test_images)
        )
        data = replace(whole, train=spread(whole.train, chosen.images), test=spread(*scored))
        for epsilon in chosen.epsilons:
            for mode in chosen.modes:
                tune, _, share = mode.partition(":")
                keywords = {"model": chosen.model, "image_size": 56, "tune": tune, "lp_share": share or None}
                keywords["epochs"] = None if tune in ("lp", "auto") else chosen.epochs
                runs = [run(data, epsilon=epsilon, seed=seed, **keywords) for seed in chosen.seeds]
                curve = " ".join(f"{100 * point['accuracy']:.0f}" for point in runs[0].get("knn_accuracy", ()))
                label = mode if tune != "auto" else f"auto: {runs[0]['tune']}"
                accuracy = summary(metrics["accuracy"] for metrics in runs)
                print_row(name, f"{epsilon:g}", label, runs[0]["settings"]["lp_share"], accuracy, curve)


if __name__ == "__main__":
    main()
