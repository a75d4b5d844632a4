"""Every name that code written for DomainBed imports."""

import importlib
import operator

import pytest

from domainbed import catalog

NAMES = {
    "algorithms": f"""ALGORITHMS get_algorithm_class Algorithm Algorithm.update Algorithm.predict AbstractDANN
        AbstractMMD AbstractMMD.mmd IRM._irm_penalty {" ".join(catalog.UPSTREAM_ALGORITHMS)}""",
    "datasets": f"""DATASETS get_dataset_class num_environments MultipleEnvironmentImageFolder
        MultipleDomainDataset.N_STEPS MultipleDomainDataset.CHECKPOINT_FREQ MultipleDomainDataset.N_WORKERS
        MultipleDomainDataset.ENVIRONMENTS MultipleDomainDataset.INPUT_SHAPE
        {" ".join(catalog.UPSTREAM_DATASETS)}""",
    "hparams_registry": "default_hparams random_hparams",
    "networks": "Featurizer Classifier MLP MNIST_CNN ResNet DinoV2 ContextNet WholeFish Identity",
    "lib.wide_resnet": "Wide_ResNet",
    "lib.misc": """seed_hash split_dataset accuracy make_weights_for_balanced_classes
        random_pairs_of_minibatches split_meta_train_test print_row print_separator Tee ParamDict
        MovingAverage.update l2_between_dicts proj LARS Nonparametric.estimate_parameters Nonparametric.icdf
        SupConLossLambda ErmPlusPlusMovingAvg.update_sma""",
    "lib.fast_data_loader": "InfiniteDataLoader InfiniteDataLoaderWithoutReplacement FastDataLoader",
    "lib.query": """make_selector_fn hashable Q.group Q.group_map Q.map Q.select Q.filter Q.filter_equals
        Q.filter_not_none Q.filter_not_nan Q.flatten Q.unique Q.sorted Q.argmax Q.min Q.max Q.sum Q.len Q.mean
        Q.std Q.mean_std""",
    "lib.reporting": "load_records get_grouped_records",
    "model_selection": """SelectionMethod.run_acc SelectionMethod.hparams_accs SelectionMethod.sweep_acc
        IIDAccuracySelectionMethod LeaveOneOutSelectionMethod OracleSelectionMethod
        IIDAutoLRAccuracySelectionMethod get_test_records""",
    "scripts.sweep": """Job.NOT_LAUNCHED Job.INCOMPLETE Job.DONE Job.launch Job.delete make_args_list
        all_test_env_combinations""",
    "scripts.collect_results": "format_mean print_table print_results_tables",
    "command_launchers": "REGISTRY local_launcher dummy_launcher multi_gpu_launcher",
}


@pytest.mark.parametrize("module_name", NAMES)
def test_upstreams_names_can_be_imported(module_name):
    module = importlib.import_module(f"domainbed.{module_name}")
    missing = []
    for name in NAMES[module_name].split():
        try:
            operator.attrgetter(name)(module)
        except AttributeError:
            missing.append(name)
    assert missing == []
