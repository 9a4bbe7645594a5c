"""Keeps released import paths and names working. Importing this module turns it on.

To move or rename a public name, add a line to `MOVED`:

    "old.module": "new.module"                       every name that has no line of its own
    "old.module:old_name": "new.module:new_name"

A released helper that has no successor lives on at the end of this file.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "common.batch": "common.sampling",
    "common.batch:Runs": "common.sampling:BlockShuffle",
    "common.batch:Samples": "common.sampling:SeededDataset",
    "common.errors:handling": "common.errors:signal_handlers",
    "common.files:cannot_write": "common.files:write_error",
    "common.files:discard": "common.files:remove_path",
    "common.files:is_hidden": "common.file_checks:is_hidden",
    "common.files:publish": "common.files:commit_staged",
    "common.files:says_disk_is_full": "common.files:is_disk_full",
    "common.files:unused": "common.files:unused_path",
    "common.files:unwrapped": "common.files:skip_wrapper_folders",
    "common.files:whole_or_absent": "common.files:atomic_write",
    "common.flags:Amount": "common.flags:NonNegativeFloat",
    "common.flags:Count": "common.flags:PositiveInt",
    "common.flags:Whole": "common.flags:NonNegativeInt",
    "common.impostors": "common.file_checks",
    "common.impostors:impostor": "common.file_checks:describe_wrong_type",
    "common.impostors:impostor_under": "common.file_checks:wrong_type_hint",
    "common.impostors:refuse_impostor": "common.file_checks:check_file_type",
    "common.impostors:unreadable": "common.file_checks:read_error",
    "common.land:Encoding": "common.land:LandEncoding",
    "common.land:rgb": "common.land:hex_to_rgb",
    "common.land_pictures": "data.land.drawing",
    "common.land_pictures:visible": "data.land.drawing:layer_to_rgb",
    "common.land_pictures:with_legend": "data.land.drawing:add_legend",
    "common.land_sets": "common.land",
    "common.land_sets:METRES": "common.land:RAW_HEIGHTS",
    "common.limits": "common.file_checks",
    "common.limits:CONFIG": "common.file_checks:YAML_LIMIT",
    "common.limits:FRAME": "common.file_checks:FRAME_LIMIT",
    "common.limits:JSON": "common.file_checks:JSON_LIMIT",
    "common.limits:MATCHES": "common.file_checks:MATCHES_LIMIT",
    "common.limits:MATCH_FILE": "common.file_checks:MATCH_FILE_LIMIT",
    "common.limits:NESTING": "common.file_checks:NESTING_LIMIT",
    "common.limits:RASTER": "common.file_checks:RASTER_LIMIT",
    "common.limits:RECORD": "common.file_checks:RECORD_LIMIT",
    "common.limits:SCENE": "common.file_checks:SCENE_LIMIT",
    "common.limits:VALUES": "common.file_checks:YAML_VALUES_LIMIT",
    "common.limits:expansion": "common.file_checks:expansion_limit",
    "common.loading": "common.safe_load",
    "common.loading:check_stored_size": "data.files:check_stored_size",
    "common.loading:read_pickled_module": "models.segment.convert:read_pickled_module",
    "common.loading:read_plain_pickle": "data.pairs.oanet:read_plain_pickle",
    "common.loading:read_unpacked": "common.safe_load:read_decompressed",
    "common.match_picture": "data.pairs.drawing",
    "common.match_picture:tiled": "data.pairs.drawing:image_grid",
    "common.messages": "common.logging",
    "common.messages:progress": "common.logging:progress_bar",
    "common.pictures": "common.panels",
    "common.pictures:Picture": "common.panels:ImageFrames",
    "common.pictures:continuation": "common.panels:rollout_animation",
    "common.pictures:encode": "common.panels:encode_image",
    "common.pose": "models.matching.pose",
    "common.pose:Estimator": "models.matching.estimators:Estimator",
    "common.pose:Pose": "models.matching.estimators:Pose",
    "common.pose:recover_pose": "models.matching.estimators:recover_pose",
    "common.pose:robust_pose": "models.matching.estimators:robust_pose",
    "common.precision:is_eager_cpu": "models.fast_paths:is_eager_cpu",
    "common.randomness": "common.sampling",
    "common.randomness:or_fresh": "common.sampling:noise_or_default",
    "common.slot_pictures": "data.scenes.drawing",
    "common.slot_pictures:coloured": "data.scenes.drawing:colour_labels",
    "common.text_files": "common.safe_load",
    "common.viewpoints:Encoding": "common.viewpoints:ViewpointEncoding",
    "common.viewpoints:POSE": "common.viewpoints:POSE_ENTRIES",
    "common.viewpoints:focus": "common.viewpoints:focus_point",
    "common.viewpoints:looking": "common.viewpoints:look_along",
    "common.viewpoints:orbit": "common.viewpoints:orbit_cameras",
    "data.cache:cache_root": "common.files:cache_root",
    "data.cache:one_at_a_time": "data.cache:cache_lock",
    "data.clip_arrays": "data.video.arrays",
    "data.clip_cache": "data.video.dataset",
    "data.clip_cache:decode": "data.video.dataset:decode_to_cache",
    "data.clip_files": "data.video.discover",
    "data.clip_files:Part": "data.video.discover:SplitLoader",
    "data.clip_hub": "data.video.hub",
    "data.clip_places:Places": "common._compat:Places",
    "data.clip_windows": "data.video.dataset",
    "data.clips": "data.video.dataset",
    "data.colmap:reconstruction_around": "data.colmap:reconstruction_containing",
    "data.cursor": "data.video.seek",
    "data.cursor:Cursor": "data.video.seek:VideoCursor",
    "data.digits": "data.video.synthetic",
    "data.digits:Bounce": "data.video.synthetic:Trajectory",
    "data.digits:Digits": "data.video.synthetic:DigitPool",
    "data.digits:bounce": "data.video.synthetic:sample_trajectory",
    "data.footage": "data.video.sources",
    "data.footage:Content": "data.video.sources:VideoContent",
    "data.footage:Footage": "data.video.sources:VideoCollection",
    "data.footage:Reader": "data.video.sources:FrameReader",
    "data.footage:Source": "data.video.sources:VideoSource",
    "data.footage:past_damage": "data.video.sources:skip_damaged",
    "data.idx": "data.video.synthetic",
    "data.images:fit": "data.images:crop_and_resize",
    "data.images:opened_image": "data.images:open_image",
    "data.land_classes": "data.land.classes",
    "data.land_classes:Legend": "data.land.classes:ClassLegend",
    "data.land_classes:never_seen": "data.land.classes:unknown_class_message",
    "data.land_classes:with_shares": "data.land.classes:with_class_frequencies",
    "data.land_crops": "data.land.crops",
    "data.land_crops:Place": "data.land.crops:TileRegion",
    "data.land_data": "data.land.dataset",
    "data.land_hub": "data.land.hub",
    "data.land_layouts": "data.land.discover",
    "data.land_layouts:Collection": "data.land.discover:TileCollection",
    "data.land_layouts:Scene": "data.land.discover:Tile",
    "data.land_places": "data.land.regions",
    "data.land_places:open_scenes": "data.land.regions:open_tiles",
    "data.land_places:warn_of_new_classes": "data.land.regions:warn_of_unknown_classes",
    "data.land_reading": "data.land.scaling",
    "data.land_scaling": "data.land.scaling",
    "data.land_splits": "data.land.dataset",
    "data.land_splits:hold_out": "common._compat:hold_out",
    "data.land_splits:split_place": "data.land.regions:split_region",
    "data.landscapes": "data.land.synthetic",
    "data.landscapes:built_in_scenes": "data.land.synthetic:built_in_tiles",
    "data.levels": "data.images",
    "data.levels:as_bytes": "data.images:to_uint8",
    "data.levels:to_bytes_factor": "data.images:uint8_scale",
    "data.match_files": "data.pairs.match_files",
    "data.nerf": "data.transforms",
    "data.nerf:Frame": "data.transforms:PosedFrame",
    "data.nerf:poses_of": "data.transforms:stack_poses",
    "data.nerf:scene_folder": "data.transforms:nerf_scene_folder",
    "data.oanet_scenes": "data.pairs.oanet",
    "data.oanet_scenes:is_raw_scene": "data.pairs.oanet:is_oanet_scene",
    "data.oanet_scenes:published_list": "data.pairs.oanet:find_published_pairs",
    "data.oanet_scenes:raw_pairing": "data.pairs.oanet:oanet_pairing",
    "data.pair_cache": "data.pairs.hdf5",
    "data.pair_cache:matched_scene": "data.pairs.hdf5:match_scene",
    "data.pair_choice": "data.pairs.pairing",
    "data.pair_choice:Choice": "data.pairs.pairing:PairSelection",
    "data.pair_data": "data.pairs.dataset",
    "data.pair_example": "data.pairs.dataset",
    "data.pair_hdf5": "data.pairs.hdf5",
    "data.pair_hdf5:holds_other_things": "data.pairs.hdf5:is_hdf5_without_pairs",
    "data.pair_hub": "data.pairs.hub",
    "data.pair_hub:hub_parts": "data.pairs.hub:hub_subsets",
    "data.pair_records": "data.pairs.base",
    "data.pair_records:NAMES": "data.pairs.base:OANET_FIELDS",
    "data.pair_records:REQUIRED": "data.pairs.base:REQUIRED_FIELDS",
    "data.pair_scenes": "data.pairs.discover",
    "data.pair_scenes:Scene": "data.pairs.discover:PairScene",
    "data.pair_scenes:files_beside": "data.pairs.discover:sibling_split_files",
    "data.pair_scenes:find_scenes": "data.pairs.discover:find_pair_scenes",
    "data.pair_synthetic": "data.pairs.synthetic",
    "data.pair_training": "data.pairs.dataset",
    "data.pairs:PairSource": "data.pairs.base:PairSource",
    "data.pairs:Pairs": "data.pairs.base:PairDataset",
    "data.pairs:Part": "data.pairs.base:PairSubset",
    "data.pairs:labelled": "data.pairs.base:label_pair",
    "data.photographs": "data.pairs.sift",
    "data.photographs:Sift": "data.pairs.sift:SiftConfig",
    "data.photographs:normalised": "data.pairs.sift:normalise_matches",
    "data.raster_forms": "data.land.raster",
    "data.raster_forms:as_shown": "data.land.raster:as_displayed",
    "data.raster_forms:check_size": "data.land.raster:check_raster_size",
    "data.raster_pool": "data.land.scan",
    "data.raster_survey": "data.land.scan",
    "data.raster_survey:Surveyed": "data.land.scan:RasterInfo",
    "data.raster_survey:survey": "data.land.scan:scan_raster",
    "data.raster_writer": "data.land.writer",
    "data.raster_writer:Window": "data.land.writer:OutputWindow",
    "data.rasters": "data.land.raster",
    "data.rasters:COLOUR": "data.land.raster:COLOUR_FLAG",
    "data.rasters:boxes": "data.land.raster:covering_boxes",
    "data.rasters:gdal": "data.land.raster:gdal_env",
    "data.rasters:open_file": "data.land.raster:open_scanned_raster",
    "data.rasters:spread": "data.land.raster:spread_indices",
    "data.ray_caster": "data.scenes.ray_caster",
    "data.ray_caster:Layout": "data.scenes.ray_caster:SceneLayout",
    "data.ray_caster:cast": "data.scenes.ray_caster:cast_rays",
    "data.ray_caster:scatter": "data.scenes.ray_caster:scatter_discs",
    "data.ray_caster:shadowed": "data.scenes.ray_caster:in_shadow",
    "data.ray_caster:standing": "data.scenes.ray_caster:solids_on_floor",
    "data.ray_caster:surface": "data.scenes.ray_caster:hit_surface",
    "data.scene_arrays": "data.scenes.base",
    "data.scene_arrays:gather": "data.scenes.base:gather_images",
    "data.scene_arrays:scene_of": "data.scenes.base:scene_from_arrays",
    "data.scene_clips": "data.scenes.video",
    "data.scene_clips:times": "data.scenes.video:frame_times",
    "data.scene_data": "data.scenes.dataset",
    "data.scene_data:Split": "data.scenes.dataset:SceneSplit",
    "data.scene_data:Survey": "data.scenes.dataset:SceneSummary",
    "data.scene_data:spaced": "data.scenes.dataset:spaced_indices",
    "data.scene_data:survey": "data.scenes.dataset:summarise_scenes",
    "data.scene_files": "data.scenes.torch_files",
    "data.scene_hdf5": "data.scenes.hdf5",
    "data.scene_hub": "data.scenes.hub",
    "data.scene_hub:HubPictures": "data.scenes.hub:HubImages",
    "data.scene_images": "data.scenes.images",
    "data.scene_images:numbered": "data.scenes.images:renumber_labels",
    "data.scene_images:picture_scene": "data.scenes.images:image_scene",
    "data.scene_kinds": "data.scenes.synthetic",
    "data.scene_kinds:Generated": "data.scenes.synthetic:SceneKindName",
    "data.scene_kinds:Kind": "data.scenes.synthetic:SceneKind",
    "data.scene_lists": "data.scenes.npz",
    "data.scene_lists:read_archive": "data.scenes.npz:read_npz_scene",
    "data.scene_objects": "data.scenes.sampling",
    "data.scene_photographs": "data.scenes.photos",
    "data.scene_photographs:frames_of": "data.scenes.photos:read_posed_frames",
    "data.scene_photographs:world_at": "data.scenes.photos:world_frame_at",
    "data.scene_places": "data.scenes.discover",
    "data.scene_places:Found": "data.scenes.discover:FoundScenes",
    "data.scene_places:OnlyVideo": "data.scenes.discover:OnlyVideoError",
    "data.scene_places:one_scene": "data.scenes.discover:shared_nerf_scene",
    "data.scene_pool": "data.scenes.synthetic",
    "data.scene_pool:ScenePool": "data.scenes.synthetic:RenderedScenes",
    "data.scene_records": "data.scenes.tfrecord",
    "data.scene_records:RecordScenes": "data.scenes.tfrecord:TFRecordScenes",
    "data.scene_records:decode": "data.scenes.tfrecord:decode_frame",
    "data.scene_tabletops": "data.scenes.synthetic",
    "data.scene_tabletops:blocks": "data.scenes.synthetic:lay_out_blocks",
    "data.scene_tabletops:clevr": "data.scenes.synthetic:lay_out_clevr",
    "data.scene_tabletops:paint_blocks": "data.scenes.synthetic:shade_blocks",
    "data.scene_tabletops:paint_clevr": "data.scenes.synthetic:shade_clevr",
    "data.scene_views": "data.scenes.sampling",
    "data.scenes:Lazy": "data.scenes.base:LazyImages",
    "data.scenes:Part": "data.scenes.base:SceneSubset",
    "data.scenes:Pictures": "data.scenes.base:ViewImages",
    "data.scenes:Reading": "data.scenes.base:ReadConfig",
    "data.scenes:Scene": "data.scenes.base:PosedScene",
    "data.scenes:Scenes": "data.scenes.base:SceneSource",
    "data.scenes:Shards": "data.scenes.base:ShardedScenes",
    "data.scenes:T": "data.scenes.base:T",
    "data.scenes:first_readable": "data.scenes.base:first_readable",
    "data.scenes:report_damage": "common.sampling:report_bad_sample",
    "data.soft_edges:BLURRED": "data.soft_edges:BLURRED_MASK_ADVICE",
    "data.soft_edges:JPEG_MASK": "data.soft_edges:JPEG_MASK_ADVICE",
    "data.soft_edges:NEAR": "data.soft_edges:COLOUR_TOLERANCE",
    "data.soft_edges:inside": "data.soft_edges:patch_interiors",
    "data.soft_edges:on_slopes": "data.soft_edges:edge_blends",
    "data.soft_edges:sharpened": "data.soft_edges:sharpen_mask",
    "data.soft_edges:tally": "data.soft_edges:count_values",
    "data.splits:own_split": "data.splits:declared_split",
    "data.splits:usual_name": "data.splits:canonical_split",
    "data.textures": "data.video.synthetic",
    "data.tfrecords": "data.scenes.tfrecord",
    "data.tfrecords:scan": "data.scenes.tfrecord:scan_records",
    "data.video:KeyFrame": "data.video.codec:KeyFrame",
    "data.video:Numbered": "data.video.codec:NumberedFrame",
    "data.video:VideoFile": "data.video.codec:VideoFile",
    "data.video:address": "data.video.codec:ffmpeg_address",
    "data.video:quarter_turns": "data.video.codec:quarter_turns",
    "data.video:read_video": "data.video.codec:read_video",
    "data.video_copy": "data.video.transcode",
    "data.video_copy:Filter": "data.video.transcode:FrameFilter",
    "data.video_index": "data.video.seek",
    "data.video_index:Index": "data.video.seek:KeyFrameIndex",
    "data.video_index:index_of": "data.video.seek:key_frame_index",
    "data.video_index:survey_all": "data.video.seek:scan_videos",
    "data.video_writer": "data.video.codec",
    "data.video_writer:Colours": "data.video.codec:ColourTags",
    "data.videos": "data.video.sources",
    "data.videos:Piece": "data.video.sources:Segment",
    "data.videos:Survey": "data.video.sources:VideoScan",
    "data.videos:Video": "data.video.sources:UsableVideo",
    "data.videos:hold_out": "data.video.sources:split_videos",
    "data.videos:long_enough": "data.video.sources:drop_short_segments",
    "data.videos:readable": "data.video.sources:readable_videos",
    "data.videos:summary": "data.video.sources:describe_videos",
    "data.videos:with_pieces": "data.video.sources:drop_empty_videos",
    "data.window_data": "data.video.windows",
    "data.window_data:WholeTextures": "data.video.windows:FullFrameTextures",
    "data.window_data:WholeWindows": "data.video.windows:FullFrameWindows",
    "data.windows": "data.video.sources",
    "data.windows:Cut": "data.video.sources:WindowSpec",
    "data.windows:Windows": "data.video.window_dataset:WindowDataset",
    "data.worlds": "data.scenes.base",
    "data.worlds:World": "data.scenes.base:WorldFrame",
    "data.worlds:world_of": "data.scenes.base:fit_world_frame",
    "evaluation.class_scores": "evaluation.class_metrics",
    "evaluation.class_scores:class_scores": "evaluation.class_metrics:class_metrics",
    "evaluation.class_scores:confusion": "evaluation.class_metrics:confusion_matrix",
    "evaluation.disentanglement": "evaluation.object_metrics",
    "evaluation.gan:ImageScorer": "evaluation.gan:GeneratorScorer",
    "evaluation.image_scores": "evaluation",
    "evaluation.naming": "evaluation",
    "evaluation.naming:score_name": "evaluation:metric_key",
    "evaluation.pose_scores": "evaluation.matching",
    "evaluation.segment:ClassScorer": "evaluation.segment:SegmentationScorer",
    "evaluation.segmentation": "evaluation.object_metrics",
    "evaluation.segmentation:overlaps": "evaluation.object_metrics:overlap_table",
    "evaluation.superres:SharpnessScorer": "evaluation.superres:SuperResScorer",
    "evaluation.vae:FutureScorer": "evaluation.vae:RolloutScorer",
    "inference.intrinsics:Calibrated": "inference.intrinsics:CalibratedImage",
    "inference.intrinsics:calibrated": "inference.intrinsics:calibrate_image",
    "inference.intrinsics:from_flag": "inference.intrinsics:camera_from_flag",
    "inference.scene_inputs:GivenScene": "inference.scene_inputs:InputScene",
    "inference.setting": "inference",
    "inference.tiling": "inference.land_inputs",
    "inference.tiling:tiled": "inference.tiles:apply_in_tiles",
    "models.averaging": "models.layers",
    "models.averaging:update_average": "models.layers:update_ema",
    "models.batch_norm": "models.layers",
    "models.batch_norm:sum_over_processes": "models.layers:sum_across_ranks",
    "models.card": "models.pretrained",
    "inference.two_views:best_pose": "models.matching.estimators:best_pose",
    "models.context_norm": "models.matching.blocks",
    "models.convolution": "models.fast_paths",
    "models.convolution:recurring": "models.fast_paths:batched_weight_gradient",
    "models.flow": "models.superres.flow",
    "models.flownet": "models.superres.flownet",
    "models.flownet:MULTIPLE": "models.superres.flownet:SIZE_MULTIPLE",
    "models.flownet:Refinement": "models.superres.flownet:RefinementBlock",
    "models.gaussian": "models.layers",
    "models.gaussian:kl_at": "models.layers:kl_at_sample",
    "models.gqn": "models.views.gqn",
    "models.gqn:Term": "models.views.gqn:LazyTensor",
    "models.grid_layers:Sides": "models.grid_layers:Size2d",
    "models.grid_layers:gaussian": "models.grid_layers:gaussian_head",
    "models.grid_layers:lstm": "models.grid_layers:lstm_step",
    "models.grid_layers:there_and_back": "models.grid_layers:up_down_matrix",
    "models.importing": "models.pretrained",
    "models.importing:check_fit": "models.pretrained:check_state_dict",
    "models.importing:importer": "models.pretrained:checkpoint_importer",
    "models.importing:renamed": "models.pretrained:rename_keys",
    "models.iodine": "models.objects.iodine",
    "models.jump": "models.views.jump",
    "models.mulmon": "models.objects.mulmon",
    "models.mulmon:Terms": "models.objects.mulmon:MulMONOutput",
    "models.objects_import": "models.objects.convert",
    "models.objects_init": "models.objects.initialisation",
    "models.objects_init:tune_slot_weights": "models.objects.initialisation:init_slot_weights",
    "models.pretrained:stored_class": "models.pretrained:stored_model_name",
    "models.recompute": "models.layers",
    "models.recompute:Recomputing": "models.layers:Checkpointable",
    "models.resampling": "models.superres.resampling",
    "models.resampling:Shrink": "models.superres.resampling:Downsampling",
    "models.resampling:enlarge": "models.superres.resampling:upscale",
    "models.resampling:inside": "models.superres.resampling:crop_border",
    "models.resampling:shrink": "models.superres.resampling:downsample",
    "models.sganet": "models.matching.sganet",
    "models.sganet:Pruning": "models.matching.sganet:SGANetOutput",
    "models.sganet:Stage": "models.matching.sganet:PruningStage",
    "models.sganet:Use": "models.matching.sganet:SideInputUse",
    "models.sganet:Verdict": "models.matching.sganet:InlierLogits",
    "models.sganet_blocks": "models.matching.blocks",
    "models.sganet_blocks:Annular": "models.matching.blocks:AnnularConv",
    "models.sganet_blocks:RING": "models.matching.blocks:RING_SIZE",
    "models.sganet_blocks:Residual": "models.matching.blocks:PointResBlock",
    "models.sganet_blocks:take": "models.matching.blocks:gather_points",
    "models.sganet_blocks:unit": "models.matching.blocks:linear_norm",
    "models.sganet_import": "models.matching.convert",
    "models.sganet_pose": "models.matching.pose",
    "models.slot_layers": "models.objects.blocks",
    "models.slot_layers:EVIDENCE": "models.objects.blocks:REFINER_CHANNELS",
    "models.slot_layers:halvings": "models.objects.blocks:strided_convs",
    "models.slot_layers:perceptron": "models.objects.blocks:mlp",
    "models.slot_mixture": "models.objects.mixture",
    "models.slot_model": "models.objects.base",
    "models.spade": "models.gan.spade",
    "models.spade_blocks": "models.gan.blocks",
    "models.spade_blocks:Down": "models.gan.blocks:DownBlock",
    "models.spade_blocks:Norm": "models.gan.blocks:SPADENorm",
    "models.spade_blocks:Residual": "models.gan.blocks:SPADEResBlock",
    "models.spade_blocks:Style": "models.gan.blocks:BlockConfig",
    "models.spade_blocks:mirrored": "models.gan.blocks:reflect_pad",
    "models.spade_discriminator": "models.gan.discriminator",
    "models.spade_discriminator:Judgement": "models.gan.discriminator:DiscriminatorOutput",
    "models.spade_import": "models.gan.convert",
    "models.spade_import:import_unet": "models.segment.convert:import_unet",
    "models.spade_import:load_unet": "models.segment.convert:load_unet",
    "models.uncompiled": "common.private_apis",
    "models.unet": "models.segment.unet",
    "models.view_encoders": "models.views.encoders",
    "models.view_encoders:Pyramid": "models.views.encoders:PyramidEncoder",
    "models.view_encoders:Tower": "models.views.encoders:TowerEncoder",
    "models.view_model": "models.views.base",
    "models.views_import": "models.views.convert",
    "models.views_init": "models.views.initialisation",
    "models.views_init:tune_weights": "models.views.initialisation:init_view_weights",
    "models.vrnn": "models.vae.vrnn",
    "models.vrnn_blocks": "models.vae.blocks",
    "models.vrnn_blocks:FirstState": "models.vae.blocks:InitialState",
    "models.vrnn_blocks:conv3": "models.vae.blocks:conv3x3",
    "models.vrnn_import": "models.vae.convert",
    "models.vsrnet": "models.superres.vsrnet",
    "models.vsrnet:Enlarged": "models.superres.vsrnet:VSRNetOutput",
    "models.vsrnet_import": "models.superres.convert",
    "train_gan:GRADIENT_LIMIT": "train_gan:MAX_GRAD_NORM",
    "train_gan:ScoreOptions": "train_gan:MetricOptions",
    "train_gan:UpdateOptions": "train_gan:OptimiserOptions",
    "train_matching:UpdateOptions": "train_matching:OptimiserOptions",
    "train_objects:FREE": "train_objects:SHAPE_INDEPENDENT",
    "train_objects:ScoreOptions": "train_objects:MetricOptions",
    "train_objects:later_weigh_more": "train_objects:linearly_weighted_mean",
    "train_segment:ScoreOptions": "train_segment:MetricOptions",
    "train_segment:UpdateOptions": "train_segment:OptimiserOptions",
    "train_superres:UpdateOptions": "train_superres:OptimiserOptions",
    "train_superres:flow_lessons": "train_superres:make_flow_pairs",
    "train_superres:flow_rate": "train_superres:flow_learning_rate",
    "train_vae:FuturesOptions": "train_vae:RolloutOptions",
    "train_views:ScoreOptions": "train_views:MetricOptions",
    "training.adam": "training.optim",
    "training.batches": "training.loader",
    "training.batches:HostBatch": "training.samples:HostBatch",
    "training.batches:read_batch": "training.samples:read_batch",
    "training.best": "training.validation",
    "training.checkpoints:Newest": "training.checkpoints:NewestCheckpoint",
    "training.checkpoints:aside": "training.checkpoints:set_aside_path",
    "training.checkpoints:find_newest": "training.checkpoints:find_newest_checkpoint",
    "training.checkpoints:prune": "training.checkpoints:prune_checkpoints",
    "training.command_line": "training.cli",
    "training.config_file": "training.run_folder",
    "training.config_file:as_flags": "training.cli:as_flags",
    "training.eval_only": "training.validation",
    "training.eval_only:score_stored_model": "training.validation:evaluate_saved_model",
    "training.failures": "training.preemption",
    "training.failures:explained": "training.preemption:explain_failure",
    "training.failures:give_up": "training.checkpoints:abort_diverged",
    "training.figures": "training.logs",
    "training.figures:Figures": "training.logs:Metrics",
    "training.figures:Tally": "training.logs:MetricTracker",
    "training.figures:mean_of": "training.logs:mean_metrics",
    "training.guard": "training.optim",
    "training.guard:Guard": "training.optim:NonFiniteGuard",
    "training.guard:guarded": "training.optim:skip_if_nonfinite",
    "training.guard:not_finite": "training.optim:any_nonfinite",
    "training.inventory": "training.manifest",
    "training.inventory:Inventory": "training.manifest:DataManifest",
    "training.inventory:take_inventory": "training.manifest:build_manifest",
    "training.launch": "training.distributed",
    "training.launch:own_cores": "training.distributed:cores_per_process",
    "training.logs:Logs": "training.logs:RunLogger",
    "training.logs:save_picture": "training.logs:save_image",
    "training.options:LeavesTrainingAlone": "training.options:MayChangeOnResume",
    "training.options:adopt": "training.options:adopt_options",
    "training.options:groups": "training.options:option_groups",
    "training.options:pick": "training.options:pick_options",
    "training.options:plain_values": "training.options:options_as_dict",
    "training.order": "common.sampling",
    "training.process": "training.start",
    "training.resume": "training.run_folder",
    "training.resume:locked": "training.run_folder:run_lock",
    "training.resume:take_up": "training.start:resume_or_start",
    "training.run_folder:INVENTORY_FILE": "training.run_folder:MANIFEST_FILE",
    "training.run_folder:shown": "training.run_folder:display_path",
    "training.run_folder:starting_model": "training.run_folder:init_from_path",
    "training.schedules": "training.optim",
    "training.schedules:RateOptions": "training.optim:ScheduleOptions",
    "training.schedules:closing_fall": "training.optim:linear_decay",
    "training.schedules:learning_rate": "training.optim:scheduled_lr",
    "training.scoring": "training.validation",
    "training.scoring:Report": "training.validation:EvalReport",
    "training.scoring:Table": "training.validation:MetricTable",
    "training.speed": "training.logs",
    "training.speed:Speed": "training.logs:StepTimer",
    "training.stopping": "training.preemption",
    "training.stopping:CutShort": "training.preemption:Preempted",
    "training.stopping:Stops": "common._compat:Stops",
    "training.stopping:leave_if_stopping": "training.preemption:raise_if_preempted",
    "training.together": "training.distributed",
    "training.together:agree": "training.distributed:any_across_ranks",
    "training.together:least": "training.distributed:min_across_ranks",
    "training.together:on_each": "training.distributed:run_on_all_ranks",
    "training.together:on_main": "training.distributed:run_on_main_rank",
    "training.transcript": "training.logs",
    "training.transcript:note_error": "common.logging:append_traceback",
    "training.transcript:start_transcript": "common.logging:start_logging",
    "training.transcript:transcript_in": "common.logging:log_to_file",
}

_PREFIX = __name__.removesuffix("common._compat")  # `visionloops.` once installed
_OLD_MODULES = {key.partition(":")[0] for key in MOVED}
_OLD_PACKAGES = {module.rpartition(".")[0] for module in _OLD_MODULES} - {""}
_FORWARDED = {_PREFIX + module for module in _OLD_MODULES | _OLD_PACKAGES}


def _lookup(target: str) -> Any:
    """The object that `module:name` refers to."""
    module, _, name = target.partition(":")
    return getattr(import_module(_PREFIX + module), name)


def _old_names(old: str) -> list[str]:
    """The names that `from old import *` has to supply beyond the module's own."""
    names = [key.partition(":")[2] for key in MOVED if key.startswith(f"{old}:")]
    if old in MOVED:
        names += [name for name in vars(import_module(_PREFIX + MOVED[old])) if name[0] != "_"]
    return names


class _Forwarding(ModuleType):
    """A module that looks up in `MOVED` the names that it does not have."""

    @property
    def __all__(self) -> list[str]:
        own = vars(self).get("__all__", [name for name in vars(self) if name[0] != "_"])
        return list(dict.fromkeys([*own, *_old_names(self.__name__.removeprefix(_PREFIX))]))

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self.__all__})

    def __getattr__(self, name: str) -> Any:
        old = self.__name__.removeprefix(_PREFIX)
        if f"{old}:{name}" in MOVED:
            return _lookup(MOVED[f"{old}:{name}"])
        if f"{old}.{name}" in _OLD_MODULES:
            return import_module(f"{self.__name__}.{name}")
        if old in MOVED and name[0] != "_":
            return _lookup(f"{MOVED[old]}:{name}")
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


class _Finder(Loader):
    """Imports an old module: the real one if it still exists, and otherwise an empty one."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _FORWARDED:
            return None
        others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, others), None)
        if spec is None:  # a script that is not there is no old module
            return ModuleSpec(name, self) if "." in name.removeprefix(_PREFIX) else None
        if spec.loader is not None:
            spec.loader.create_module = self.create_module
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Forwarding(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """An old module has no code of its own."""


@dataclass
class Places:
    """Replaced by `data.splits.SplitPolicy`."""

    data: Any
    val_data: str | None
    side: int
    time_axis: int | None = None
    columns: Sequence[str] = ()

    @cached_property
    def training(self) -> Any:
        return self._splits[0]()

    @property
    def is_split(self) -> bool:
        return self.val_data is not None or self._splits[1] is not None

    def held_out(self) -> Any:
        everything, held_out = self._find(self.val_data) if self.val_data else self._splits
        return (held_out or everything)()

    @cached_property
    def _splits(self) -> Any:
        return self._find(self.data) if isinstance(self.data, str) else self.data

    def _find(self, spec: str) -> Any:
        find_videos = _lookup("data.video.discover:find_videos")
        return find_videos(spec, self.side, self.time_axis, self.columns)


def hold_out(collection: Any, names: Sequence[str], given: Any) -> tuple[list[Any], list[Any]]:
    """Replaced by `data.land.dataset.TileSplit`."""
    split = _lookup("data.land.dataset:TileSplit")(lambda: collection, names, None)
    if given:
        split._val_data = lambda: given.scenes
    return split.train, split.val


@cache
def _stops() -> type:
    """`PreemptionHandler`, with the start time that it used to keep in the class."""
    starts = _lookup("training.start:process_starts")

    class Stops(_lookup("training.preemption:PreemptionHandler")):  # type: ignore[misc]
        _start = None

        @classmethod
        def start_clock(cls, cfg: Any) -> None:
            cls._start = _lookup("training.preemption:ProcessStart").of(cfg)
            starts.update(dict.fromkeys(starts, cls._start))

        def __init__(self, max_minutes: float | None, save_seconds: float) -> None:
            super().__init__(max_minutes, save_seconds, [self._start, *starts.values()][-1])

    return Stops


def __getattr__(name: str) -> Any:
    if name == "Stops":  # built on first use, since its base class needs torch
        return _stops()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


sys.meta_path.insert(0, _Finder())
for _name in _FORWARDED & sys.modules.keys():  # those that are importing this module just now
    sys.modules[_name].__class__ = _Forwarding
